"""Checkpoints that make false claims under valid checksums."""

import json
import math
import struct

import xxhash


def read_index(path):
    """The manifest, and the index's sections by name."""
    manifest = json.loads((path / "manifest.json").read_bytes())
    with open(path / manifest["index"]["name"], "rb") as index:
        return manifest, {s["name"]: index.read(s["size"]) for s in manifest["index"]["sections"]}


def reseal(path, edit=lambda manifest: None, **changed):
    """Rewrites a checkpoint's manifest and sections, with checksums that match."""
    manifest, sections = read_index(path)
    sections.update(changed)
    (path / manifest["index"]["name"]).write_bytes(b"".join(sections.values()))
    manifest["index"]["size"] = sum(map(len, sections.values()))
    manifest["index"]["sections"] = [
        {"name": name, "size": len(data), "xxh3": xxhash.xxh3_128_hexdigest(data)}
        for name, data in sections.items()
    ]
    del manifest["manifest_xxh3"]
    edit(manifest)
    body = json.dumps(manifest, separators=(",", ":"))[:-1].encode()
    seal = f',"manifest_xxh3":"{xxhash.xxh3_128_hexdigest(body)}"}}'
    (path / "manifest.json").write_bytes(body + seal.encode())


def numbers(*values):
    encoded = bytearray()
    for value in values:
        while value >= 128:
            encoded.append(value % 128 + 128)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def text(data):
    return numbers(len(data)) + data


class Table:
    """A tensor table of one dtype, which takes any claim."""

    def __init__(self, dtype=b"uint8", item_size=1, chunk_size=1 << 18):
        self._head = numbers(chunk_size, 1) + text(dtype) + numbers(item_size)
        self._item_size, self._chunk_size = item_size, chunk_size
        self._records, self.names = [], []

    def piece(self, start, extent, offset=4096, shard=0):
        """With checksums of zero."""
        chunks = -(-math.prod(extent) * self._item_size // self._chunk_size)
        return numbers(*start, *extent, shard, offset, 0) + bytes(16 * chunks)

    def compressed_piece(self, length, frames):
        """All of a flat tensor, with the same frames for each chunk, and no checksum of data."""
        chunks = -(-length * self._item_size // self._chunk_size)
        stored = numbers(len(frames)) + xxhash.xxh3_128_digest(frames)
        return numbers(0, length, 0, 4096, 1) + bytes(16 * chunks) + stored * chunks

    def add(self, name, shape, pieces):
        head = text(name.encode()) + numbers(0, 0, len(shape), *shape, len(pieces))
        self.names.append(name)
        self._records.append(head + b"".join(pieces))
        return self

    def tie(self, name, row):
        self.names.append(name)
        self._records.append(text(name.encode()) + numbers(row + 1))
        return self

    def __bytes__(self):
        offsets = [0]
        for record in self._records:
            offsets.append(offsets[-1] + len(record))
        count = len(self._records)
        packed = struct.pack(f"<{count}I", *offsets[:-1])
        return self._head + numbers(count) + packed + b"".join(self._records)
