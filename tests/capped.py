"""Uses a checkpoint in every way, in a process with little memory and time."""

import json
import os

from support import run_python

MEMORY = 1 << 30  # of address space, the interpreter's and NumPy's included
CPU_SECONDS = 40
FILE_SIZE = 1 << 28

READS = ("load", "slice", "diff", "convert")
USES = (*READS, "inspect")

_CHILD = f"""
    import contextlib, json, os, resource, sys, tempfile, warnings
    for limit, value in [
        (resource.RLIMIT_AS, {MEMORY}),
        (resource.RLIMIT_CPU, {CPU_SECONDS}),
        (resource.RLIMIT_FSIZE, {FILE_SIZE}),
        (resource.RLIMIT_CORE, 0),
    ]:
        resource.setrlimit(limit, (value, value))
    import ckptstore
    from ckptstore._cli import main

    def command(*arguments):
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            with contextlib.suppress(SystemExit):
                main.commands[arguments[0]].main(list(arguments[1:]), standalone_mode=False)

    def convert():
        with tempfile.TemporaryDirectory() as directory:
            ckptstore.convert(path, directory + "/converted")

    def slice_each():
        with ckptstore.open(path) as opened:
            for name in opened:
                opened.slice(name)[...]

    def verify():
        for problem in ckptstore.verify(path).problems:
            raise ckptstore.CorruptCheckpointError(problem)

    path, *wanted = sys.argv[1:]
    uses = {{
        "load": lambda: ckptstore.load(path),
        "select": lambda: ckptstore.load(path, select="*"),
        "slice": slice_each,
        "verify": verify,
        "convert": convert,
        "inspect": lambda: command("inspect", path),
        "diff": lambda: command("diff", path, path),
    }}
    warnings.simplefilter("ignore")
    refusals = dict.fromkeys(wanted)
    for use in wanted:
        print("trying", use, file=sys.stderr, flush=True)
        try:
            uses[use]()
        except ckptstore.CheckpointError as error:
            refusals[use] = str(error)[:2000]
    print(json.dumps(refusals))
"""


def refusals(path, uses):
    """For each use, the message of its error, or None. Any error but our own fails the test."""
    # Each thread would otherwise reserve address space of its own.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    return json.loads(run_python(_CHILD, path, *uses, env=environment, timeout=300).stdout)


def assert_refused(path, cause, uses=USES):
    for use, message in refusals(path, uses).items():
        assert message is not None, f"{use} did not refuse it"
        assert cause in message and path.name in message, f"{use}: {message}"


def assert_works(path, uses=USES):
    assert refusals(path, uses) == dict.fromkeys(uses)
