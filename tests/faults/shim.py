"""Deciding the fate of system calls, in a process that was started with shim.c preloaded."""

import contextlib
import ctypes
import os
import subprocess
import threading
from pathlib import Path

PROCEED = 0
PRETEND = -1  # returns 0 and does nothing
SHORTEN = -2  # a read or write moves a part of its bytes

_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)


def build(directory):
    library = directory / "shim.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-U_FORTIFY_SOURCE"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", *flags, "-o", library, source, "-ldl"], check=True)
    return library


@contextlib.contextmanager
def watching(directory, decide):
    """`decide` is given the name and path of each call below the directory, before it is made.

    It returns an errno or one of the verdicts above. Syncs that it lets proceed are skipped, since
    only a power cut could tell.
    """
    turn, crashes = threading.Lock(), []

    @_Hook
    def hook(call, path):
        try:
            with turn:
                verdict = decide(call.decode(), os.fsdecode(path))
        except BaseException as error:  # ctypes would only print it
            crashes.append(error)
            return PROCEED
        return verdict or (PRETEND if call == b"fsync" else PROCEED)

    watch = ctypes.CDLL(None).shim_watch
    watch(os.fsencode(os.path.realpath(directory)), hook)
    try:
        yield
    finally:
        watch(b"", None)
        if crashes:
            raise crashes[0]
