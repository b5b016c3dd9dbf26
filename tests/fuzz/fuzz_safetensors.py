"""An input is the JSON header of a safetensors file."""

import contextlib
import json
import struct

import harness

MAX_DATA = 4096


def data_size(header):
    """What the header asks for, so that it gets past the check of the file's size."""
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        entries = [entry for name, entry in json.loads(header).items() if name != "__metadata__"]
        return range(MAX_DATA).index(max(entry["data_offsets"][1] for entry in entries))
    return 0


def prepare(directory):
    path = directory / "model.safetensors"

    def try_header(header):
        path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(data_size(header)))
        harness.read_every_way(path)

    return try_header


harness.fuzz(prepare, harness.mutate_json)
