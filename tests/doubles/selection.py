"""Puts Graphcore's SDK, or the doubles of it, in place for one test."""

import contextlib
import importlib.util
import os
import pathlib
import sys

from . import link

_DOUBLES = pathlib.Path(__file__).parent / "sdk"
_PACKAGES = ("popdist", "poptorch", "popxl", "popxl_addons")


def _is_installed(package):
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def sdk_for(test, *packages):
    """The real packages if the test is marked `ipu` and they are installed; else the doubles.

    Yields the environment in which a child process gets the same.
    """
    if test.get_closest_marker("ipu") and all(map(_is_installed, packages)):
        yield dict(os.environ)
        return
    real = _take_modules()
    sys.path.insert(0, str(_DOUBLES))
    link.reset()
    try:
        paths = [_DOUBLES, _DOUBLES.parent.parent, os.environ.get("PYTHONPATH")]
        yield {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    finally:
        sys.path.remove(str(_DOUBLES))
        _take_modules()
        sys.modules.update(real)
