"""Unpickling that runs nothing.

No name in a pickle is ever imported. Those on the allow-list get functions of ours that build plain
data, and every other gets an Inert class, which only records what it was given.
"""

from __future__ import annotations

import collections
import pathlib
import pickle
from typing import IO, Any, Callable, Mapping

from .._errors import CorruptCheckpointError
from .._text import printable

Builders = Mapping[str, Callable[..., Any]]

# Safety does not rest on this list: these would be inert like any other name. But no checkpoint has
# a reason to call them, so such a file deserves a refusal and not a note.
_HOSTILE_MODULES = frozenset(
    {"os", "posix", "nt", "subprocess", "sys", "socket", "shutil", "runpy", "pty", "importlib"}
)
_HOSTILE_BUILTINS = frozenset({"eval", "exec", "execfile", "compile", "open", "__import__"})
# Python 2's names, which protocol 2 still uses, and NumPy's, which differ by release.
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}


class Sealed:
    """Holds what a builder made. A pickle could otherwise set any attribute of it."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("it sets the state of something that has none")


class Inert:
    """Stands for an object of a class, or the result of a function, that is not on the list."""

    name: str
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Inert:
        self = super().__new__(cls)
        self.arguments, self.state, self.items, self.elements = arguments, None, keywords, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)


def _bytes(data: Any = b"", encoding: str = "latin-1") -> bytes:
    """Protocol 2 has no bytes, and writes them as Latin-1 text."""
    return data.encode("latin-1") if isinstance(data, str) else b"" + data


def only_items(source: Any = ()) -> Any:
    """Only what is already in memory, so that a few bytes cannot ask for a huge container."""
    if not isinstance(source, (list, tuple, dict, set, frozenset)):
        raise pickle.UnpicklingError(f"it makes a container of a {type(source).__name__}")
    return source


_BUILDERS: Builders = {
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.set": lambda *source: set(only_items(*source)),
    "builtins.frozenset": lambda *source: frozenset(only_items(*source)),
    "collections.OrderedDict": lambda *source: collections.OrderedDict(only_items(*source)),
    "collections.Counter": lambda *source: collections.Counter(only_items(*source)),
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": lambda source=(), maxlen=None: collections.deque(
        only_items(source), maxlen
    ),
    "copyreg._reconstructor": lambda kind, base, state: kind(*() if state is None else (state,)),
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.WindowsPath": pathlib.PureWindowsPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], source: str, builders: Builders) -> None:
        super().__init__(file, encoding="latin-1")
        self._source = source
        self._builders = {**_BUILDERS, **builders}

    def find_class(self, module: str, name: str) -> Any:
        module = _MODULE_ALIASES.get(module, module)
        path = f"{module}.{name}"
        if module.partition(".")[0] in _HOSTILE_MODULES or (
            module == "builtins" and name in _HOSTILE_BUILTINS
        ):
            raise CorruptCheckpointError(
                printable(f"{self._source} holds a pickle that would call {path}. ")
                + "Nothing was run. Do not load this file with any other tool"
            )
        builder = self._builders.get(path)
        if builder is None:
            return type("Inert", (Inert,), {"name": path})
        return lambda *arguments: builder(*arguments)  # a new one, for the pickle to do as it likes


def unpickle(
    file: IO[bytes],
    source: str,
    builders: Builders | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """Reads one pickle. `plain_data.to_plain` makes its result fit to hand out."""
    members = {"persistent_load": staticmethod(persistent_load)} if persistent_load else {}
    unpickler = type("Unpickler", (_Unpickler,), members)(file, source, builders or {})
    return unpickler.load()
