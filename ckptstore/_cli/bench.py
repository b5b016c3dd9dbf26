from __future__ import annotations

from typing import Any

import click

from .._bench.runner import BenchmarkError, run_benchmark
from .._text import size_text
from .common import LOCATION, json_option, print_json, print_lines, table

_TITLES = {
    "durable_save": "durable save",
    "save": "save, no sync",
    "cold_load": "cold load",
    "warm_load": "warm load",
    "restore": "warm restore",
    "stall": "async stall",
}


def _seconds(cell: dict[str, Any]) -> str:
    return f"{cell['seconds']:.3f} ({cell['fastest']:.3f}-{cell['slowest']:.3f})"


def _lines(report: dict[str, Any]) -> list[str]:
    rows = [["", "", "seconds (range)", "GB/s", "time / ours", "extra MiB"]]
    for operation, title in _TITLES.items():
        cells = {name: r[operation] for name, r in report["results"].items() if operation in r}
        for name, cell in cells.items():
            rows.append(
                [
                    title if name == "ckptstore" else "",
                    name,
                    _seconds(cell),
                    f"{report['bytes'] / cell['seconds'] / 1e9:.2f}",
                    f"{cell['seconds'] / cells['ckptstore']['seconds']:.2f}",
                    "" if cell["extra_bytes"] is None else f"{cell['extra_bytes'] / 2**20:.0f}",
                ]
            )
    heading = (
        f"{size_text(report['bytes'])} in {report['tensors']} {report['framework']} tensors, "
        f"in {report['path']}; medians of {report['rounds']}"
    )
    failures = [f"{name} failed: {cause}" for name, cause in report["failures"].items()]
    return [heading, "", *table(rows, right=(3, 4, 5)), *failures]


@click.command("bench")
@click.argument("directory", type=LOCATION, default=".")
@click.option(
    "--size", type=click.FloatRange(0.001, 1000), default=0.5, show_default=True, help="In GB."
)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@json_option
def command(directory: str, size: float, rounds: int, as_json: bool) -> None:
    """Time saves and loads in DIRECTORY, beside the peers that are installed."""
    try:
        report = run_benchmark(directory, int(size * 1e9), rounds)
    except (BenchmarkError, OSError) as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        print_json(report)
    else:
        print_lines(_lines(report))
