from __future__ import annotations

import dataclasses
import sys

import click

from .._verifying import verify
from .common import LOCATION, counted, json_option, print_json, print_lines


@click.command("verify")
@click.argument("path", type=LOCATION)
@json_option
def command(path: str, as_json: bool) -> None:
    """Check every byte of a checkpoint against its checksums."""
    report = verify(path)
    if as_json:
        print_json({"ok": report.ok, **dataclasses.asdict(report)})
    elif report.ok:
        print_lines([f"{path}: OK"])
    else:
        lost = f" ({counted(len(report.damaged), 'tensor')})" if report.damaged else ""
        print_lines([*report.problems, f"{path}: DAMAGED{lost}"])
    sys.exit(0 if report.ok else 1)
