import types

import numpy as np

from .ir import open_graphs
from .tensor import Tensor, computed


def host_load(stream, name=None):
    tensor = Tensor()
    open_graphs[-1].program.append(lambda values: values.update({tensor: values[stream]}))
    return tensor


def host_store(stream, tensor):
    def run(values):
        values["outputs"][stream] = np.array(values[tensor], stream.dtype.as_numpy())

    open_graphs[-1].program.append(run)


def _accumulate_(variable, change):
    return computed(lambda value, by: np.add(value, by, out=value), variable, change)


var_updates = types.SimpleNamespace(accumulate_=_accumulate_)
