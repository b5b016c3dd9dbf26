from __future__ import annotations

from dataclasses import dataclass

from ._arguments import PathLike, resolve_path
from ._errors import CorruptCheckpointError
from ._native_reader import NativeReader
from ._progress import Progress, ProgressSetting
from ._text import printable, quoted
from ._tree import nodes


@dataclass(frozen=True)
class VerifyReport:
    path: str
    damaged: list[str]  # the names of tensors that cannot be read
    problems: list[str]  # a sentence for each finding, with its file

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: PathLike, *, threads: int | None = None, progress: ProgressSetting = None
) -> VerifyReport:
    """Checks every byte of a checkpoint. Damage is reported; only other errors are raised.

    If the manifest or the index is damaged, no tensor can be read or named.
    """
    path = resolve_path(path)
    try:
        with NativeReader(path, threads) as reader, Progress("Verifying", progress) as shown:
            reader.metadata()
            for node in nodes.tensors_in(reader.tree()):
                reader.info_of(node)
            found = reader.find_damage(shown.whole())
    except CorruptCheckpointError as error:
        return VerifyReport(path, [], [str(error)])
    return VerifyReport(
        path,
        list(dict.fromkeys(tensor for _, tensor, _ in found if tensor is not None)),
        [
            ("" if tensor is None else f"tensor {quoted(tensor)}: ")
            + printable(f"{file} is damaged: {cause}")
            for file, tensor, cause in found
        ],
    )
