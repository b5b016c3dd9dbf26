"""Instances of one run. They meet, through files, at every transfer."""

import atexit
import itertools
import os
import pathlib
import time

_meetings = itertools.count()


def isPopdistEnvSet():
    return "DOUBLE_INSTANCES" in os.environ


def getInstanceIndex():
    return int(os.environ.get("DOUBLE_INSTANCE", 0))


def getNumInstances():
    return int(os.environ.get("DOUBLE_INSTANCES", 1))


def _sign(instance, event):
    return pathlib.Path(os.environ["DOUBLE_MEETING_PLACE"], f"{instance}-{event}")


def meet_the_others(kind):
    """Raises where the real thing would hang."""
    if getNumInstances() == 1:
        return
    meeting = next(_meetings)
    own = _sign(getInstanceIndex(), "draft")
    own.write_text(kind)
    own.rename(_sign(getInstanceIndex(), meeting))
    for other in range(getNumInstances()):
        while not _sign(other, meeting).exists() and not _sign(other, "ended").exists():
            time.sleep(0.002)
        if not _sign(other, meeting).exists() or _sign(other, meeting).read_text() != kind:
            raise RuntimeError(f"instance {other} took no part in this {kind}")


if getNumInstances() > 1:
    atexit.register(_sign(getInstanceIndex(), "ended").touch)
