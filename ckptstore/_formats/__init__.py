"""Other libraries' file formats, one module each. They are recognised by content."""

from __future__ import annotations

import errno
import importlib
from typing import Iterator

from .._errors import CheckpointNotFoundError
from .._files.paths import StoredPath
from .._text import printable
from .base import Format
from .blaming import blaming, read_head

# The more particular come first: torch, Keras and NumPy files are all zip archives.
_MODULES = (
    *("safetensors_file", "torch_file", "keras_h5", "numpy_file"),
    *("torch_dcp", "popxl_session", "hub_folder", "orbax_tree", "tf_bundle", "flax_msgpack"),
)


def all_formats() -> Iterator[Format]:
    """Each is imported only when it is reached."""
    return (importlib.import_module(f".{name}", __name__).FORMAT for name in _MODULES)


def recognise(path: StoredPath) -> Format | None:
    """None for a directory in no known format, or a path with nothing at it."""
    with blaming(path):
        head = read_head(path) if path.is_file() else b""
        for format in all_formats():
            if format.recognises(path, head):
                return format
    if not head:
        return None
    raise CheckpointNotFoundError(
        errno.ENOENT,
        f"no checkpoint at {printable(str(path))}: it is a file in no format that ckptstore reads "
        f"(it begins with {head[:16]!r}). For one of ckptstore's own, pass the directory",
    )
