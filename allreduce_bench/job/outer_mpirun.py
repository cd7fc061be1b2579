"""The mpirun that is this rank's parent, when the user started it and we did not."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_KILL_AFTER_WAITING = """
import psutil, sys
for mpirun in psutil.wait_procs([psutil.Process(int(sys.argv[1]))], timeout=8)[1]:
    for process in [*mpirun.children(), mpirun]:
        process.kill()
"""


def _is_mpirun(process: psutil.Process) -> bool:
    # Prefixes also match names such as mpiexec.hydra and orterun_wrapper.
    return process.name().startswith(("mpirun", "mpiexec", "orterun", "prterun"))


def kill_mpirun_if_it_hangs() -> None:
    """Have mpirun killed if it is still there in 8 s. It waits for ever for a cut-off host."""
    with suppress(OSError, psutil.Error, StopIteration):
        mpirun = next(p for p in psutil.Process().parents() if _is_mpirun(p))
        subprocess.Popen(
            [sys.executable, "-c", _KILL_AFTER_WAITING, str(mpirun.pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # mpirun kills this rank's whole process group.
        )


def stderr_reaches_terminal() -> bool:
    """Return whether mpirun passes stderr to a terminal untagged, which isatty cannot tell."""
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
