"""The files of TaskSession.save_checkpoint: model/<key>.npz, session_info.json, dataloader.bin."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import zipfile
from typing import IO, Any, Container, Iterator, NamedTuple

import numpy as np

from ..._errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    Refusal,
    from_core,
)
from ..._formats import file_sets
from ..._formats.base import LazyTensor
from ..._formats.numpy_file import write_archive
from ..._formats.popxl_session import (
    FIELDS,
    LOADER,
    MODEL,
    encode_fields,
    file_of,
    files_in,
    parse_fields,
)
from ..._location import locate
from ..._memory import NDArray
from ..._text import printable, quoted


class Contents(NamedTuple):
    variables: dict[str, NDArray]
    fields: dict[str, Any] | None
    loader: bytes | None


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


def _holds_ckptstore_layout(directory: str) -> bool:
    return locate(directory).survey()[0] in ("committed", "orphaned")


def is_at(directory: str) -> bool:
    """A ckptstore checkpoint in the same directory is the newer one, since `write` refuses that."""
    if not os.path.isdir(directory) or _holds_ckptstore_layout(directory):
        return False
    with _using_storage("read", directory):
        return bool(file_sets.locate(directory) or files_in(directory))


def _read_array(archive: zipfile.ZipFile, member: str) -> NDArray:
    # Read whole, so that its CRC is checked before its header is believed.
    array = np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_fields(path: str) -> dict[str, Any]:
    with _parsing(path) as file:
        return parse_fields(file)


def read(directory: str, wanted: Container[str]) -> tuple[Contents, dict[str, str]]:
    """The contents with only the wanted variables, and the file name of every variable there."""
    with _using_storage("read", directory):
        files = file_sets.locate(directory) or files_in(directory)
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
        model = printable(os.path.join(directory, MODEL))
        raise CheckpointNotFoundError(errno.ENOENT, f"there are no variables (*.npz) in {model}")
    loader = None
    if LOADER in files:
        with _parsing(files[LOADER]) as file:
            loader = file.read()
    fields = _read_fields(files[FIELDS]) if FIELDS in files else None
    return Contents(variables, fields, loader), keys


def _as_json(fields: dict[str, Any]) -> bytes:
    try:
        return encode_fields(fields)
    except (TypeError, ValueError) as error:
        raise Refusal(
            f'session_state is not JSON ({error}). Convert it, or use layout="ckptstore"'
        ) from None


def write(directory: str, contents: Contents) -> None:
    files: dict[str, file_sets.Write] = {}
    for key, array in contents.variables.items():
        name = file_of(key)
        if name is None:
            raise Refusal(f'{quoted(key)} cannot be a file name. Use layout="ckptstore"')
        tensor = LazyTensor.of(array.dtype, array.shape, array.view)
        files[name] = functools.partial(write_archive, tensors={key: tensor})
    if contents.fields is not None:
        text = _as_json(contents.fields)
        files[FIELDS] = lambda file: file.write(text)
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
        file_sets.replace(directory, files, displaced=files_in(directory))
