"""The link between host and device. Every transfer of the doubles passes through it."""

import collections
import os
import sys

import ckptstore

_PACKAGE = os.path.dirname(ckptstore.__file__) + os.sep

# Transfers so far, by kind.
counts = collections.Counter()
# The places in ckptstore, as (file, line), that have caused a transfer.
sites = set()
# Places whose transfers do not happen, as if the call there had been removed.
cut = set()


def reset():
    for record in (counts, sites, cut):
        record.clear()


def _site():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def transfer(kind):
    """Whether the transfer is to take place. All instances have to make the same ones."""
    import popdist

    site = _site()
    if site in cut:
        return False
    if site:
        sites.add(site)
    counts[kind] += 1
    popdist.meet_the_others(kind)
    return True
