"""Starts a script as several instances, in real processes, against the doubles."""

import subprocess
import tempfile

from support import python_command


def poprun(code, *arguments, environment, instances=2):
    """Returns each instance's exit status and output."""
    with tempfile.TemporaryDirectory() as meeting_place:
        shared = {"DOUBLE_INSTANCES": str(instances), "DOUBLE_MEETING_PLACE": meeting_place}
        processes = [
            subprocess.Popen(
                python_command(code, *arguments),
                env={**environment, **shared, "DOUBLE_INSTANCE": str(index)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for index in range(instances)
        ]
        outputs = [process.communicate()[0] for process in processes]
    return [(process.returncode, output) for process, output in zip(processes, outputs)]
