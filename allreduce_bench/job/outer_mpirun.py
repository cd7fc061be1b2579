"""The mpirun above this rank, when someone else started it."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_END_IF_STILL_THERE = """
import psutil, sys
for mpirun in psutil.wait_procs([psutil.Process(int(sys.argv[1]))], timeout=8)[1]:
    for process in [*mpirun.children(), mpirun]:
        process.kill()
"""


def _is_mpirun(process: psutil.Process) -> bool:
    """By the start of its name: there are mpiexec.hydra and orterun_wrapper too."""
    return process.name().startswith(("mpirun", "mpiexec", "orterun", "prterun"))


def make_sure_mpirun_ends() -> None:
    """With its ranks gone, mpirun still waits for ever for a host that it cannot reach."""
    with suppress(OSError, psutil.Error, StopIteration):
        mpirun = next(p for p in psutil.Process().parents() if _is_mpirun(p))
        subprocess.Popen(
            [sys.executable, "-c", _END_IF_STILL_THERE, str(mpirun.pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # mpirun kills this rank's process group
        )


def shows_on_terminal() -> bool:
    """Whether this rank's stderr reaches a terminal untagged. A rank's own isatty cannot tell."""
    try:
        parent = psutil.Process().parent()
        return bool(
            parent
            and _is_mpirun(parent)
            and not any("tag" in word or "timestamp" in word for word in parent.cmdline())
            and str(Path(f"/proc/{parent.pid}/fd/2").readlink()).startswith("/dev/pts/")
        )
    except (OSError, psutil.Error):
        return False
