"""Fits a linear map with PopXL, saving in the background. Run it again, and it carries on.

python examples/popxl_session.py runs/popxl --steps 40
"""

import argparse

import numpy as np
import popxl
from popxl_addons import NamedTensors, TaskSession

import ckptstore

BATCH, FEATURES = 16, 4


def build_session(device):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        weight = popxl.variable(np.zeros((FEATURES, 1), np.float32), name="weight")
        inputs = popxl.h2d_stream((BATCH, FEATURES), popxl.float32, name="inputs")
        targets = popxl.h2d_stream((BATCH, 1), popxl.float32, name="targets")
        errors = popxl.d2h_stream((BATCH, 1), popxl.float32, name="errors")
        x = popxl.ops.host_load(inputs)
        error = x @ weight - popxl.ops.host_load(targets)
        popxl.ops.host_store(errors, error)
        popxl.ops.var_updates.accumulate_(weight, x.T @ error * (-0.1 / BATCH))
    state = NamedTensors.from_dict({"fwd.weight": weight})
    return TaskSession([inputs, targets], [errors], state, ir=ir, device_desc=device)


def train_step(session, step):
    x = np.random.RandomState(step).randn(BATCH, FEATURES).astype(np.float32)
    y = x.sum(axis=1, keepdims=True)
    errors = session.run({session.inputs[0]: x, session.inputs[1]: y})[session.outputs[0]]
    return float(np.mean(errors**2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", default="ipu_model", choices=["ipu_model", "ipu_hw"])
    arguments = parser.parse_args()

    session = build_session(arguments.device)
    with ckptstore.Store(arguments.directory, keep_last=2) as store:
        resumed = store.restore(session)
        if resumed:
            print(f"Resumed from step {resumed.step}")
        with session:
            for step in range(session.session_state["steps"] + 1, arguments.steps + 1):
                loss = train_step(session, step)
                if step % 10 == 0:
                    store.save_async(step, session, metrics={"loss": loss})
                    print(f"Step {step}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
