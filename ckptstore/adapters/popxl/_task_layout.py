"""The files of TaskSession.save_checkpoint: model/<key>.npz, session_info.json, dataloader.bin."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
import zipfile
from typing import IO, Any, Container, Iterator, NamedTuple

import numpy as np

from ... import _core
from ..._errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    Refusal,
    from_core,
)
from ..._memory import NDArray
from ..._text import printable, quoted
from . import _file_sets

LOADER = "dataloader.bin"
_FIELDS = "session_info.json"
_MODEL = "model"


class Contents(NamedTuple):
    variables: dict[str, NDArray]
    fields: dict[str, Any] | None
    loader: bytes | None


def file_of(key: str) -> str:
    return f"{_MODEL}/{key}.npz"


@contextlib.contextmanager
def _using_storage(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        message = f"cannot {action} {error.filename or path}: {error.strerror or error}"
        raise from_core("storage", message, error.errno or errno.EIO) from error


@contextlib.contextmanager
def _parsing(path: str) -> Iterator[IO[bytes]]:
    with _using_storage("read", path), open(path, "rb") as file:
        try:
            yield file
        except Exception as error:  # zipfile and NumPy answer damage with a dozen kinds
            is_storage = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
            if is_storage or isinstance(error, MemoryError):
                raise
            raise CorruptCheckpointError(
                printable(f"{path} cannot be read: {error}. Use a backup or an earlier checkpoint")
            ) from error


def _files_in(directory: str) -> dict[str, str]:
    """The paths of the layout's files, by their names in it."""
    model = os.path.join(directory, _MODEL)
    listed = sorted(os.listdir(model)) if os.path.isdir(model) else []
    # Hidden files, such as those that macOS puts in archives, are no part of it.
    names = [f"{_MODEL}/{n}" for n in listed if n.endswith(".npz") and not n.startswith(".")]
    paths = {name: os.path.join(directory, name) for name in (*names, _FIELDS, LOADER)}
    return {name: path for name, path in paths.items() if os.path.lexists(path)}


def _holds_ckptstore_layout(directory: str) -> bool:
    return _core.survey(os.fsencode(directory))[0] in ("committed", "orphaned")


def is_at(directory: str) -> bool:
    """A ckptstore checkpoint in the same directory is the newer one, since `write` refuses that."""
    if not os.path.isdir(directory) or _holds_ckptstore_layout(directory):
        return False
    with _using_storage("read", directory):
        return bool(_file_sets.locate(directory) or _files_in(directory))


def _read_array(archive: zipfile.ZipFile, member: str) -> NDArray:
    # Read whole, so that its CRC is checked before its header is believed.
    array = np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_fields(path: str) -> dict[str, Any]:
    with _parsing(path) as file:
        fields = json.load(file)
        if not isinstance(fields, dict):
            raise ValueError('it should hold an object, such as {"steps": 0}')
        steps = fields.get("steps", 0)
        if isinstance(steps, float) and steps.is_integer():
            fields["steps"] = int(steps)
        elif type(steps) is not int:
            raise ValueError(f'"steps" should be a whole number, not {steps!r}')
        return fields


def read(directory: str, wanted: Container[str]) -> tuple[Contents, dict[str, str]]:
    """The contents with only the wanted variables, and the file name of every variable there."""
    with _using_storage("read", directory):
        files = _file_sets.locate(directory) or _files_in(directory)
    variables: dict[str, NDArray] = {}
    keys: dict[str, str] = {}
    for name in (name for name in files if name.endswith(".npz")):
        with _parsing(files[name]) as file, zipfile.ZipFile(file) as archive:
            # The key inside is the true one: SDK 3.1 has underscores for dots in file names.
            for member in archive.namelist():
                key, extension = os.path.splitext(member)
                if extension != ".npy":
                    raise ValueError(f"{member!r} in it is no NumPy array")
                if keys.setdefault(key, name) != name:
                    raise ValueError(f"{keys[key]} holds {key!r} too; one of the two has to go")
                if key in wanted:
                    variables[key] = _read_array(archive, member)
    if not keys:
        model = printable(os.path.join(directory, _MODEL))
        raise CheckpointNotFoundError(errno.ENOENT, f"there are no variables (*.npz) in {model}")
    loader = None
    if LOADER in files:
        with _parsing(files[LOADER]) as file:
            loader = file.read()
    fields = _read_fields(files[_FIELDS]) if _FIELDS in files else None
    return Contents(variables, fields, loader), keys


def _write_array(key: str, array: NDArray, file: IO[bytes]) -> None:
    # Not np.savez, which would take a key such as "file" for one of its own arguments.
    with zipfile.ZipFile(file, "w") as archive:  # noqa: SIM117
        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)


def _as_json(fields: dict[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, (np.generic, np.ndarray)):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.dumps(fields, default=plain).encode("ascii")
    except (TypeError, ValueError) as error:
        raise Refusal(
            f'session_state is not JSON ({error}). Convert it, or use layout="ckptstore"'
        ) from None


def write(directory: str, contents: Contents) -> None:
    files: dict[str, _file_sets.Write] = {}
    for key, array in contents.variables.items():
        if "/" in key or key.startswith("."):
            raise Refusal(f'{quoted(key)} cannot be a file name. Use layout="ckptstore"')
        files[file_of(key)] = functools.partial(_write_array, key, array)
    if contents.fields is not None:
        text = _as_json(contents.fields)
        files[_FIELDS] = lambda file: file.write(text)
    loader = contents.loader
    if loader is not None:
        files[LOADER] = lambda file: file.write(loader)
    if os.path.isdir(directory) and _holds_ckptstore_layout(directory):
        raise CheckpointExistsError(
            errno.EEXIST,
            f"{printable(directory)} holds a checkpoint in ckptstore's layout. "
            "Save to another directory",
        )
    with _using_storage("write", directory):
        _file_sets.replace(directory, files, displaced=_files_in(directory))
