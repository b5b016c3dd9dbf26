from typing import Any, Callable, Sequence, TypedDict

from ._memory import DType, HostData, NDArray

class Manifest(TypedDict):
    attempt: str
    time: float
    step: int | None
    metrics: dict[str, float]
    ranking: tuple[str, str] | None
    tensors: int
    shards: int
    stored_bytes: int
    reused_bytes: int
    # Of the shards that steps may share: whether this save reused one without reading all of it.
    origins: dict[str, bool]

class Storage: ...

class Sources:
    def __init__(self, items: tuple[tuple[Any, ...], ...]) -> None: ...

class Arena:
    def snapshot(self, sources: Sources, threads: int) -> Sources: ...
    def release(self) -> None: ...

class TensorFiles:
    def load(
        self,
        rows: Sequence[int],
        dtypes: Sequence[DType],
        threads: int,
        progress: Callable[[int, int], None] | None,
    ) -> list[NDArray]: ...
    def read(
        self,
        items: tuple[tuple[int, Sequence[int] | None, HostData | list[int] | None], ...],
        threads: int,
        progress: Callable[[int, int], None] | None,
    ) -> None: ...

class PlainFiles(TensorFiles):
    def __init__(self, storage: Storage) -> None: ...
    def add(
        self, name: str, item_size: int, shape: Sequence[int], path: bytes, offset: int
    ) -> None: ...

class Checkpoint(TensorFiles):
    def __init__(self, storage: Storage, directory: bytes) -> None: ...
    def manifest(self) -> Manifest: ...
    def index_path(self) -> str: ...
    def rows(self) -> int: ...
    def has_section(self, name: str) -> bool: ...
    def section(self, name: str) -> bytes: ...
    def find(self, name: bytes) -> tuple[str, str, int, tuple[int, ...], int] | None: ...
    def entries(self) -> list[tuple[str, str, int, tuple[int, ...], int]]: ...
    def verify(
        self, threads: int, progress: Callable[[int, int], None] | None
    ) -> list[tuple[str, str | None, str]]: ...

class SaveOptions:
    sections: dict[str, bytes]
    step: int | None
    metrics: list[tuple[str, float]]
    ranking: tuple[str, str] | None
    overwrite: bool
    durable: bool
    shard_size: int
    chunk_size: int
    compress: bool
    incremental: bool
    base: bytes | None
    least_version: int

class GroupSave:
    def __init__(
        self,
        storage: Storage,
        directory: bytes,
        options: SaveOptions,
        rank: int,
        size: int,
        timeout: float,
        attempt: str | None,
    ) -> None: ...
    def attempt(self) -> str: ...
    def run(
        self,
        sources: Sources,
        ties: dict[str, str],
        threads: int,
        progress: Callable[[int, int], None] | None,
    ) -> Manifest: ...
    def give_up(self, cause: bytes) -> None: ...

def save(
    storage: Storage,
    directory: bytes,
    sources: Sources,
    options: SaveOptions,
    threads: int,
    progress: Callable[[int, int], None] | None,
) -> Manifest: ...
def posix_storage() -> Storage: ...
def callback_storage(backend: object) -> Storage: ...
def read_manifest(storage: Storage, directory: bytes) -> Manifest: ...
def list_directory(storage: Storage, directory: bytes) -> list[str]: ...
def survey(storage: Storage, directory: bytes) -> tuple[str, list[str]]: ...
def set_mark(storage: Storage, directory: bytes, mark: str, present: bool) -> None: ...
def remove_checkpoint(storage: Storage, directory: bytes) -> None: ...
def remove_leftovers(storage: Storage, directory: bytes, orphans_too: bool) -> None: ...
def fail_at_exit() -> None: ...
