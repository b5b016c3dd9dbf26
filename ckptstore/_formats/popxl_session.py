"""The directory of PopXL's TaskSession: model/<key>.npz, session_info.json and dataloader.bin."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zipfile
from pathlib import Path
from typing import IO, Any, Iterator

import numpy as np

from .._errors import ConversionError
from .._text import quoted
from . import file_sets, numpy_file
from .base import Contents, Damaged, Format, Output, Writer
from .blaming import blaming, read_head
from .flattening import flat_tensors

MODEL = "model"
FIELDS = "session_info.json"
LOADER = "dataloader.bin"


def files_in(directory: str) -> dict[str, str]:
    """The paths of the layout's files, by their names in it."""
    model = os.path.join(directory, MODEL)
    listed = sorted(os.listdir(model)) if os.path.isdir(model) else []
    # Hidden files, such as those that macOS puts in archives, are no part of it.
    names = [f"{MODEL}/{n}" for n in listed if n.endswith(".npz") and not n.startswith(".")]
    paths = {name: os.path.join(directory, name) for name in (*names, FIELDS, LOADER)}
    return {name: path for name, path in paths.items() if os.path.lexists(path)}


def file_of(key: str) -> str | None:
    """None if the key cannot be a file name."""
    return None if "/" in key or "\0" in key or key.startswith(".") else f"{MODEL}/{key}.npz"


def parse_fields(file: IO[bytes]) -> dict[str, Any]:
    fields = json.load(file)
    if not isinstance(fields, dict):
        raise ValueError('it should hold an object, such as {"steps": 0}')
    steps = fields.get("steps", 0)
    if isinstance(steps, float) and steps.is_integer():
        fields["steps"] = int(steps)
    elif type(steps) is not int:
        raise ValueError(f'"steps" should be a whole number, not {steps!r}')
    return fields


def encode_fields(fields: Any) -> bytes:
    """Raises TypeError or ValueError for what is not JSON."""

    def plain(value: Any) -> Any:
        if isinstance(value, (np.generic, np.ndarray)):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    return json.dumps(fields, default=plain).encode("ascii")


def recognises(path: Path, head: bytes) -> bool:
    return path.is_dir() and bool(
        file_sets.locate(str(path)) or set(files_in(str(path))) - {LOADER}
    )


def _open_member(path: Path, name: str) -> IO[bytes]:
    # A model has too many files to hold open. A member outlives the closing of its archive.
    with zipfile.ZipFile(path) as archive:
        return archive.open(name)


def _variables(files: dict[str, str]) -> Iterator[tuple[Path, Contents]]:
    for path in (Path(path) for name, path in files.items() if name.endswith(".npz")):
        with blaming(path):
            read_head(path)
            with zipfile.ZipFile(path) as archive:
                found = numpy_file.read_members(
                    path, functools.partial(_open_member, path), archive
                )
        yield path, found


def read(directory: Path, stack: contextlib.ExitStack) -> Contents:
    """In the shape in which a live session is saved, so that it restores into one."""
    files = file_sets.locate(str(directory)) or files_in(str(directory))
    variables: dict[str, Any] = {}
    contents = Contents({"variables": variables})
    for path, found in _variables(files):
        # The key inside is the true one: SDK 3.1 has underscores for dots in file names.
        if set(found.state) & set(variables):
            raise Damaged("another file holds the same variable", path)
        variables.update(found.state)
        contents.notes += found.notes
    if not variables:
        raise Damaged(f"there are no variables (*.npz) in its directory {MODEL}")
    if FIELDS in files:
        with blaming(Path(files[FIELDS])), open(files[FIELDS], "rb") as file:
            contents.state["session_state"] = parse_fields(file)
    if LOADER in files:
        contents.state["dataloader"] = Path(files[LOADER]).read_bytes()
    contents.weights = {k: v for k, v in variables.items() if not k.startswith("optim.")}
    return contents


def write(contents: Contents, output: Output) -> None:
    output.omit_metadata(contents)
    (output.path / MODEL).mkdir(parents=True)
    state, fields = contents.state, {"steps": 0}
    if isinstance(state, dict) and "variables" in state:
        rest = dict(state)
        state, fields = rest.pop("variables"), rest.pop("session_state", fields)
        if isinstance(rest.get("dataloader"), bytes):
            (output.path / LOADER).write_bytes(rest.pop("dataloader"))
        for key in rest:
            output.omit(str(key), "a TaskSession has only variables, session_state and a file")
    try:
        (output.path / FIELDS).write_bytes(encode_fields(fields))
    except (TypeError, ValueError) as error:
        output.omit("session_state", f"it is not JSON: {error}")
    for key, tensor in flat_tensors(state, ".", output).items():
        name = file_of(key)
        if name is None:
            raise ConversionError(f"{quoted(key)} cannot be a file name. Rename it")
        numpy_file.write_archive(output.path / name, {key: tensor})


def _existing(path: Path) -> list[Path]:
    return [path / name for name in (MODEL, FIELDS, LOADER) if (path / name).exists()]


FORMAT = Format("PopXL", recognises, read, Writer("popxl", (), write, _existing))
