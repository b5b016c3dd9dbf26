"""A run that has saved one step, and a second that has not been compiled yet."""

import popdist  # noqa: F401
from poptorch_runs import Net, Run, make_options

import ckptstore
from ckptstore.adapters.poptorch import Anchors, Executable


def anchoring():
    options = make_options()
    options.anchorTensor("gradient", "Gradient___fc2.weight")
    return options


first = Run(options=anchoring()).train(1)
records = {"anchors": Anchors(first.executor), "executable": Executable(first.executor)}
store = ckptstore.Store("run")
path = store.save(1, {**first.state, **records}).path

second = Run(options=anchoring())
executor, state, step = second.executor, second.state, 2
model, options = Net(), make_options()
