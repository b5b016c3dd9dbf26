"""File systems of a trial's own, to fill up or to cut the power of. They need root.

Each is mounted in a new mount namespace, so no other process sees it, and it goes when the
process that made it ends. That process should therefore be one of `processes.in_child`.
"""

import contextlib
import ctypes
import fcntl
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from .processes import call_libc

_CLONE_NEWNS = 0x20000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_EXT4_IOC_SHUTDOWN = 0x8004587D
_NO_LOG_FLUSH = 2


def _mount(source, path, kind, options, flags=0):
    names = map(os.fsencode, (source, path, kind))
    call_libc("mount", *names, ctypes.c_ulong(flags), options.encode())


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextlib.contextmanager
def _opened(path, flags=os.O_RDONLY):
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def tmpfs(size):
    call_libc("unshare", _CLONE_NEWNS)
    _mount("none", "/", "none", "", _MS_REC | _MS_PRIVATE)
    with tempfile.TemporaryDirectory() as path:
        _mount("tmpfs", path, "tmpfs", f"size={size}")
        try:
            yield Path(path)
        finally:
            call_libc("umount2", os.fsencode(path), 2)  # MNT_DETACH: a trainer may hold it still


@contextlib.contextmanager
def ext4(size):
    with tmpfs(2 * size) as memory:
        image = memory / "image"
        image.touch()
        os.truncate(image, size)
        _run("mkfs.ext4", "-q", "-b4096", "-Elazy_itable_init=0,lazy_journal_init=0", image)
        device = _run("losetup", "--find", "--show", image)
        with _opened(device):
            # A device that is open is detached at its last close, even if this process is killed.
            _run("losetup", "--detach", device)
            disk = LoopDisk(device, memory / "mounted")
            try:
                yield disk
            finally:
                disk.unmount()


class LoopDisk:
    def __init__(self, device, path):
        self._device, self.path = device, path
        self._is_mounted = False
        path.mkdir()

    def boot(self, options):
        """Forgets all that is cached, and replays the journal."""
        self.unmount()
        # The timed journal commit is put off, so that a trial decides whether there is one.
        _mount(self._device, self.path, "ext4", f"commit=600,{options}")
        self._is_mounted = True

    def unmount(self):
        if self._is_mounted:
            call_libc("umount", os.fsencode(self.path))
            self._is_mounted = False

    def settle(self):
        with self._own_root() as root:
            call_libc("syncfs", root)

    def cut_power(self, commit_journal):
        """A journal commit persists renames and deletions, but not the data that was not synced."""
        with self._own_root() as root:
            if commit_journal:  # as any program's fsync would, or ext4's timer
                with _opened(self.path / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as log:
                    os.write(log, b".")
                    os.fsync(log)
            fcntl.ioctl(root, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))

    @contextlib.contextmanager
    def _own_root(self):
        with _opened(self.path, os.O_RDONLY | os.O_DIRECTORY) as root:
            if not self._is_mounted or os.fstat(root).st_dev != os.stat(self._device).st_rdev:
                raise RuntimeError(f"{self.path} is not on the trial's own {self._device}")
            yield root
