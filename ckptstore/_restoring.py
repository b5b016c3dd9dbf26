from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping

from . import _frameworks
from ._errors import CheckpointError, MismatchError, message_of
from ._location import StorageOptions, Where
from ._matching import Load, Match
from ._progress import Progress, ProgressSetting
from ._reader import Reader, size_of
from ._readers import open_reader
from ._text import printable, quoted
from ._transfer import fill

_CHANGED = "The target was changed, and is only partly restored"


@dataclass(frozen=True)
class RestoreResult:
    state: Any = field(repr=False)  # the target, with its immutable leaves replaced
    missing: list[str]  # in the target only
    unused: list[str]  # in the checkpoint only
    mismatched: list[str]  # in both, with another shape, dtype or kind
    step: int | None
    metrics: dict[str, float]


def _listing(title: str, lines: list[str]) -> str:
    return f"\n{title} ({len(lines)}):" + "".join(f"\n  {line}" for line in lines) if lines else ""


def _mismatches(match: Match) -> list[str]:
    return [f"{quoted(name)}: {printable(cause)}" for name, cause in match.mismatched.items()]


def _check_fit(match: Match, path: str, strict: bool) -> None:
    if match.idle_rules:
        raise MismatchError(
            printable(f"rename has rules that match no name in {path}: {match.idle_rules}. ")
            + "Its keys are names in the checkpoint, such as 'model/encoder'"
        )
    if strict and (match.missing or match.unused or match.mismatched):
        raise MismatchError(
            f"{printable(path)} does not fit the target, which was left untouched."
            + _listing("Missing from the checkpoint", [quoted(name) for name in match.missing])
            + _listing("Unused by the target", [quoted(name) for name in match.unused])
            + _listing("Mismatched", _mismatches(match))
            + "\nPass strict=False to restore what fits, or rename={old: new} to pair names."
        )
    if match.mismatched:
        warnings.warn(
            f"some values in {printable(path)} do not fit, and were not restored."
            + _listing("Mismatched", _mismatches(match)),
            stacklevel=3,
        )


@contextlib.contextmanager
def _changing_the_target() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        message = f"{message_of(error)}. {_CHANGED}"
        arguments = (error.errno, message) if isinstance(error, OSError) else (message,)
        raise type(error)(*arguments) from error.__cause__


def _load_object(load: Load, state: Any, path: str) -> None:
    try:
        load.stateful.load(state)
    except (MemoryError, CheckpointError):
        raise
    except Exception as error:
        raise MismatchError(
            f"{quoted(load.name)} refused its state from {printable(path)}: "
            f"{type(error).__name__}: {error}"
        ) from error


def _load_or_undo(loads: list[tuple[Load, Any]], path: str) -> None:
    undos: list[Callable[[], None]] = []
    try:
        for load, state in loads:
            undos.append(load.stateful.prepare_undo(_frameworks.copy_state))
            _load_object(load, state, path)
    except BaseException:
        with _changing_the_target():
            for (load, _), undo in reversed(list(zip(loads, undos))):
                try:
                    undo()
                except Exception as error:
                    raise MismatchError(f"{quoted(load.name)} refused its own state") from error
        raise


def _apply(reader: Reader, match: Match, atomic: bool, progress: ProgressSetting) -> Any:
    in_place = sum(size_of(each.info) for each in match.fills)
    total = match.new_arrays.size() + in_place * (2 if atomic else 1)
    with Progress("Restoring", progress, total) as shown:
        # All that can fail comes before the first change.
        match.new_arrays.make(shown)
        if atomic:
            reader.read_into([(each.info, None) for each in match.fills], shown.part(in_place))
        result = match.result()
        loads = [(load, load.state()) for load in match.loads]
        if atomic:
            _load_or_undo([each for each in loads if each[0].stateful.may_refuse], reader.path)
            loads = [each for each in loads if not each[0].stateful.may_refuse]

        with _changing_the_target():
            fill(reader, match.fills, shown)
            for load, state in sorted(loads, key=lambda each: each[0].stateful.loads_last):
                _load_object(load, state, reader.path)
    return result


def restore(
    path: Where,
    target: Any,
    *,
    strict: bool = True,
    atomic: bool = True,
    rename: Mapping[str, str] | None = None,
    threads: int | None = None,
    progress: ProgressSetting = None,
    storage_options: StorageOptions = None,
) -> RestoreResult:
    """Fills a state that is shaped like the saved one.

    Mutable arrays and stateful objects are filled in place. Numbers, JAX arrays and other immutable
    leaves cannot be, so take them from the result's `state`.

    Args:
        strict: Whether a missing, unused or mismatched name is an error. If not, the rest is
            restored, and the result lists them.
        atomic: Whether to verify everything before changing anything. Without it the data is read
            once, not twice, and damage leaves the target partly restored.
        rename: From names in the checkpoint, or prefixes of them, to those in the target.
        threads: How many threads read.
        progress: False for no bar at a terminal, or a function of (bytes done, bytes in all).
        storage_options: For a URL, the options of its fsspec file system.
    """
    with open_reader(path, threads, storage_options) as reader:
        match = Match(reader, target, rename or {})
        _check_fit(match, reader.path, strict)
        return RestoreResult(
            _apply(reader, match, atomic, progress),
            match.missing,
            match.unused,
            list(match.mismatched),
            reader.manifest["step"],
            reader.manifest["metrics"],
        )
