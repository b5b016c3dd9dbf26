"""Small PopXL programs. The SDK is imported late, since each test chooses it or its double."""

import json
import pathlib

import numpy as np

from ckptstore.adapters.popxl import CheckpointMixin

SHAPES = {
    **{"l1.weight": (100, 30), "l1.bias": (30,), "l2.weight": (30, 10), "l2.bias": (10,)},
    **{"l3.weight": (10, 2), "l3.bias": (2,)},
}


def make_session(seed=0, *, shapes=SHAPES, extra=None, replicas=1, kind="task", **options):
    """Linear layers whose every variable changes with each run.

    `extra(popxl, ir)` makes more variables, by key. `kind` is "task", "mixin" or "plain".
    """
    import popxl
    from popxl_addons import NamedTensors, TaskSession

    random = np.random.RandomState(seed)
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        # The names sort the other way round from the keys.
        variables = {
            key: popxl.variable(random.rand(*shape), name=f"v{9 - index}_{key}")
            for index, (key, shape) in enumerate(shapes.items())
        }
        source = popxl.h2d_stream((100,), popxl.float32, name="x")
        sink = popxl.d2h_stream((2,), popxl.float32, name="y")
        x = popxl.ops.host_load(source)
        for layer in ("l1", "l2", "l3"):
            x = x @ variables[f"{layer}.weight"] + variables[f"{layer}.bias"]
        popxl.ops.host_store(sink, x)
        for variable in variables.values():
            popxl.ops.var_updates.accumulate_(variable, variable * -0.125)
        variables.update(extra(popxl, ir) if extra else {})

    if kind == "plain":
        session = popxl.Session(ir, "ipu_model", **options)
    else:
        bases = (CheckpointMixin, TaskSession) if kind == "mixin" else (TaskSession,)
        state = NamedTensors.from_dict(variables)
        session = type("Session", bases, {})(
            [source], [sink], state, ir=ir, device_desc="ipu_model", **options
        )
    session.source, session.sink, session.by_key = source, sink, variables
    return session


def run(session):
    return session.run({session.source: np.ones(100, np.float32)})[session.sink]


def trained(runs=1, **options):
    session = make_session(**options)
    with session:
        for _ in range(runs):
            run(session)
    return session


def values_of(session):
    return {key: np.array(session.get_tensor_data(each)) for key, each in session.by_key.items()}


class FileLoader:
    """A dataloader with no more than TaskSession asks for."""

    def __init__(self, position=0):
        self.position = position

    def save(self, filename):
        pathlib.Path(filename).write_text(json.dumps(self.get_state()))

    def resume(self, filename):
        self.position = None
        self.position = json.loads(pathlib.Path(filename).read_text())["position"]

    def get_state(self):
        return {"position": self.position}


class StateLoader(FileLoader):
    """Like those of Graphcore's examples."""

    def set_state(self, state):
        self.position = state["position"]
