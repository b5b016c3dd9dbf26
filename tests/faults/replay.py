"""Records what a program does to a directory, and works out what a power cut could leave of it.

The file system assumed is the weakest that POSIX programs can use. A change of names (one create,
link, rename or removal) is atomic, but any may be lost, whatever came after it, until a directory
that it touched is synced. A file's data is garbled until that file is synced.
"""

import contextlib
import os
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from .trials import outcome_of


class Named(NamedTuple):
    entries: dict  # from (a directory's inode, a name) to an inode, or None


class Written(NamedTuple):
    inode: int
    data: bytes


class Synced(NamedTuple):
    inode: int
    path: str


class Acknowledged(NamedTuple):
    version: int


class Recording:
    """`root` starts empty. Pass `observe` to `shim.watching`; one thread at a time may write."""

    def __init__(self, root):
        self.events = []
        self._root = root
        self._top = os.stat(root).st_ino
        self._entries, self._data = {}, {}
        self._held = {}  # so that no inode's number is used again
        self._spoiled = set()
        self._outcomes = {}

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def observe(self, call, path, fails=False):
        entries = dict(self._scan(self._root, self._top))
        changed = {key: entries.get(key) for key, _ in entries.items() ^ self._entries.items()}
        self.events += [Named(changed)] if changed else []
        self._entries = entries
        if call == "fsync":
            inode = os.stat(path).st_ino
            if fails and inode in self._data:
                self._spoiled.add(inode)  # the kernel drops the pages, and reports that only once
            if not fails and inode not in self._spoiled:
                self.events.append(Synced(inode, os.path.relpath(path, self._root)))

    def acknowledge(self, version):
        with contextlib.suppress(OSError):
            os.listdir(self._root)  # a call, so that the last change is observed
        self.events.append(Acknowledged(version))

    def _scan(self, directory, directory_inode):
        for entry in list(os.scandir(directory)):
            inode = entry.stat().st_ino
            if inode not in self._held:
                self._held[inode] = os.open(entry, os.O_RDONLY)
            yield (directory_inode, entry.name), inode
            if entry.is_dir():
                yield from self._scan(entry.path, inode)
            elif (data := os.pread(self._held[inode], 1 << 21, 0)) != self._data.get(inode):
                self._data[inode] = data
                self.events.append(Written(inode, data))

    def without_each_sync(self):
        """For each sync that had work to do, yields its path, the other events, and its place.

        Its repeats that had nothing more to do go with it.
        """
        dirty, repeats = set(), {}
        groups = []
        for number, event in enumerate(self.events):
            if isinstance(event, Named):
                dirty |= {directory for directory, _ in event.entries}
            elif isinstance(event, Written):
                dirty.add(event.inode)
            elif isinstance(event, Synced):
                if event.inode in dirty:
                    dirty.remove(event.inode)
                    groups.append([])
                    repeats[event.inode] = groups[-1]
                repeats.get(event.inode, []).append(number)
        for group in groups:
            others = [event for number, event in enumerate(self.events) if number not in group]
            yield self.events[group[0]].path, others, group[0] - 1

    def outcomes(self, contender, events=None, start=0):
        """Yields (the version acknowledged, the outcome) for cuts after each event from `start`."""
        disk, chance = _Disk(self._top), random.Random(0)
        for number, event in enumerate(self.events if events is None else events):
            disk.apply(event)
            if number >= start and not isinstance(event, Written):
                for image in disk.after_cuts(chance):
                    key = image, disk.acknowledged
                    if key not in self._outcomes:
                        self._outcomes[key] = _outcome_of_image(contender, *key)
                    yield disk.acknowledged, self._outcomes[key]


class _Disk:
    def __init__(self, top):
        self.acknowledged = 0
        self._top = top
        self._changes, self._unsynced_changes = [], set()
        self._data, self._unsynced_files = {}, set()

    def apply(self, event):
        if isinstance(event, Named):
            self._unsynced_changes.add(len(self._changes))
            self._changes.append(event.entries)
        elif isinstance(event, Written):
            self._data[event.inode] = event.data
            self._unsynced_files.add(event.inode)
        elif isinstance(event, Synced):
            self._unsynced_files.discard(event.inode)
            self._unsynced_changes = {
                number
                for number in self._unsynced_changes
                if all(directory != event.inode for directory, _ in self._changes[number])
            }
        else:
            self.acknowledged = event.version

    def after_cuts(self, chance):
        """Loses none of the unsynced changes, all, each alone, all but each, and some at random."""
        unsynced = sorted(self._unsynced_changes)
        losses = [set(), *({number} for number in unsynced)]
        losses += [set(unsynced) - lost for lost in losses]
        losses += [{number for number in unsynced if chance.random() < 0.5} for _ in range(2)]
        return {self._image(lost) for lost in losses}

    def _image(self, lost):
        entries = {}
        for number, change in enumerate(self._changes):
            entries.update({} if number in lost else change)
        return frozenset(self._walk(entries, self._top, ""))

    def _walk(self, entries, top, prefix):
        for (directory, name), inode in entries.items():
            if directory == top and inode in self._data:
                data = self._data[inode]
                is_garbled = inode in self._unsynced_files
                yield prefix + name, bytes(len(data) // 2) if is_garbled else data
            elif directory == top and inode is not None:
                yield prefix + name, None
                yield from self._walk(entries, inode, f"{prefix}{name}/")


def _outcome_of_image(contender, image, acknowledged):
    root = Path(tempfile.mkdtemp())
    for name, data in sorted(image):
        (root / name).mkdir() if data is None else (root / name).write_bytes(data)
    outcome = outcome_of(contender, root, acknowledged)
    shutil.rmtree(root)
    return outcome
