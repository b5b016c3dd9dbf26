"""Training changes the classes of a model and its tensors, so that a touch downloads them."""

import collections
import contextlib
import weakref

import torch

from .device import tensors_of

_paused = []


@contextlib.contextmanager
def no_downloads():
    _paused.append(True)
    try:
        yield
    finally:
        _paused.pop()


def wrap(model, executor):
    reference = weakref.ref(executor)

    def touch():
        return not _paused and reference() is not None and reference().copyWeightsToHostIfNeeded()

    class Wrapped(type(model)):
        def copyWeightsToHostIfNeeded(self):
            return touch()

        @property
        def _host_weights_version(self):
            return reference() and reference()._host_weights_version

        def __getattribute__(self, name):
            if name in ("_parameters", "_buffers", "forward"):
                touch()
            return super().__getattribute__(name)

        def state_dict(self):
            return collections.OrderedDict(super().state_dict())  # without _metadata

    def touching(name, base):
        def __getattribute__(self, attribute):
            touch()
            return base.__getattribute__(self, attribute)

        plain_results = torch._C._disabled_torch_function_impl
        members = {"__getattribute__": __getattribute__, "__torch_function__": plain_results}
        return type(name, (base,), members)

    classes = {
        torch.nn.Parameter: touching("PoptorchParameter", torch.nn.Parameter),
        torch.Tensor: touching("PoptorchBuffer", torch.Tensor),
    }
    for tensor in tensors_of(model).values():
        tensor.__class__ = classes[type(tensor)]
    Wrapped.__name__ = f"Poptorch{type(model).__name__}"
    model.__class__ = Wrapped


@contextlib.contextmanager
def unwrapped(model):
    with no_downloads():
        before = [(each, type(each)) for each in (model, *tensors_of(model).values())]
    unwrap(model)
    try:
        yield
    finally:
        for each, kind in before:
            each.__class__ = kind


def unwrap(model):
    with no_downloads():
        for each in (model, *tensors_of(model).values()):
            if type(each).__name__.startswith("Poptorch"):
                each.__class__ = type(each).__bases__[0]
