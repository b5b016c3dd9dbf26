"""What the formats that are zip archives share."""

from __future__ import annotations

import struct
import zipfile

from .._files.paths import StoredPath
from .._files.streams import FileRange
from .base import Damaged

SIGNATURE = b"PK\x03\x04"
_HEADER = struct.Struct("<26xHH")  # the lengths of a member's name and extra field


def zip_names(path: StoredPath, head: bytes) -> list[str]:
    """Empty for anything but a zip archive."""
    if not head.startswith(SIGNATURE):
        return []
    try:
        with path.open() as file, zipfile.ZipFile(file) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        raise Damaged("it is a truncated zip archive: its directory is missing") from None


def start_of_member(archive: FileRange, member: zipfile.ZipInfo) -> int:
    """Where a member's data begins, which zipfile does not tell."""
    header = archive.read_at(member.header_offset, _HEADER.size)
    return member.header_offset + _HEADER.size + sum(_HEADER.unpack(header.data))
