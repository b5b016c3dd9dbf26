"""A store on disk: a directory of checkpoints, with no index that could go stale."""

from __future__ import annotations

import errno
import os
import re
from typing import Iterator, NamedTuple

from .. import _core
from .._errors import CheckpointExistsError, CheckpointNotFoundError
from .._text import printable

PINNED = "pinned"
_TAG_PREFIX = "tag-"
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_STEP = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,18})")


def tag_mark(tag: str) -> str:
    if not isinstance(tag, str) or not _TAG.fullmatch(tag):
        raise ValueError(
            f"a tag is up to 100 letters, digits, '_', '.' and '-', and starts with a letter or "
            f"digit; {tag!r} is not one"
        )
    return _TAG_PREFIX + tag


class StepDirectory(NamedTuple):
    step: int
    path: str
    # "committed"; "unfinished", as a killed or running save leaves it; "orphaned", if a finished
    # save has lost its manifest; or "empty", of our files.
    condition: str
    marks: list[str]

    @property
    def committed(self) -> bool:
        return self.condition == "committed"

    @property
    def tags(self) -> list[str]:
        return sorted(m[len(_TAG_PREFIX) :] for m in self.marks if m.startswith(_TAG_PREFIX))

    def manifest(self) -> _core.Manifest:
        return _core.read_manifest(os.fsencode(self.path))

    def set_mark(self, mark: str, present: bool) -> None:
        _core.set_mark(os.fsencode(self.path), mark, present)

    def remove(self) -> None:
        _core.remove_checkpoint(os.fsencode(self.path))

    def remove_leftovers(self, orphans_too: bool) -> None:
        _core.remove_leftovers(os.fsencode(self.path), orphans_too)


class StoreDirectory:
    def __init__(self, root: str) -> None:
        self.root = root

    def check_is_no_checkpoint(self) -> None:
        """Otherwise the store would look empty, and a run would start from scratch."""
        try:
            _core.read_manifest(os.fsencode(self.root))
        except CheckpointNotFoundError:
            return
        raise CheckpointExistsError(
            errno.EEXIST,
            f"{printable(self.root)} is one checkpoint, not a store of them. "
            "Pass the directory above it, or use ckptstore.restore",
        )

    def check_exists(self) -> None:
        _core.list_directory(os.fsencode(self.root))

    def path_of(self, step: int) -> str:
        return os.path.join(self.root, f"step_{step:08d}")

    def at(self, step: int) -> StepDirectory:
        path = self.path_of(step)
        condition, marks = _core.survey(os.fsencode(path))
        if os.path.islink(path):
            # It is some other run's step: a mark keeps retention away from it.
            marks.append("link")
            condition = condition if os.path.exists(path) else "orphaned"
        return StepDirectory(step, path, condition, marks)

    def numbers(self) -> list[int]:
        """Of all step directories, committed or not, in ascending order."""
        try:
            names = _core.list_directory(os.fsencode(self.root))
        except CheckpointNotFoundError:
            return []
        return sorted(int(match[1]) for match in map(_STEP.fullmatch, names) if match)

    def newest_first(self) -> Iterator[StepDirectory]:
        """Looks into each directory only when it is reached."""
        return map(self.at, reversed(self.numbers()))
