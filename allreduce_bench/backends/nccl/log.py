"""Reading which transport NCCL chose, which only its log tells."""

import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from allreduce_bench.host.settings import configured_variables
from allreduce_bench.world import World

_ECHO_SECONDS = 0.1
_VERBOSE_LEVELS = ("INFO", "TRACE")
_DEFAULT_SUBSYSTEMS = "INIT,BOOTSTRAP,ENV"
_NETWORK = re.compile(r"Using network (.+)")
_TRANSPORTS = {
    "P2P": re.compile(r" via P2P/"),
    "NVLS": re.compile(r" [1-9]\d* nvls channels"),
    "SHM": re.compile(r" via SHM/"),
    "NET": re.compile(r" via NET/"),
    "COLLNET": re.compile(r" via COLLNET/"),
    "GDRDMA": re.compile(r" via (COLL)?NET/.*/GDRDMA"),
}


class _PrivateLog:
    """A file with no name for NCCL to log into. What the user asked to see is passed on."""

    def __init__(self, asked: Mapping[str, str]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115, as NCCL keeps it until the exit
        self._echoed, self._echo_lock = 0, threading.Lock()
        level = asked.get("NCCL_DEBUG", "").upper()
        self._is_verbose = level in _VERBOSE_LEVELS
        subsystems = asked.get("NCCL_DEBUG_SUBSYS") or _DEFAULT_SUBSYSTEMS
        if not subsystems.startswith("^"):
            subsystems += ",INIT"
        self.variables = {
            "NCCL_DEBUG": level if self._is_verbose else "INFO",
            "NCCL_DEBUG_SUBSYS": subsystems if self._is_verbose else "INIT",
            "NCCL_DEBUG_FILE": f"/proc/self/fd/{self._file.fileno()}",
        }
        self._echo_to = _open_users_log(asked.get("NCCL_DEBUG_FILE")) if level else None
        if self._echo_to:
            threading.Thread(target=self._keep_echoing, daemon=True).start()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_from(self, start: int) -> bytes:
        return os.pread(self._file.fileno(), max(0, self.size - start), start)

    def echo(self) -> None:
        """Copy the new whole lines to the user's log. Below INFO, NCCL's INFO lines are ours."""
        if not self._echo_to:
            return
        with self._echo_lock, suppress(OSError):
            for line in self.read_from(self._echoed).splitlines(keepends=True):
                if line.endswith(b"\n"):
                    self._echoed += len(line)
                    if self._is_verbose or b" NCCL INFO " not in line or b"CCL version" in line:
                        self._echo_to.write(line)

    def _keep_echoing(self) -> None:
        while True:
            time.sleep(_ECHO_SECONDS)
            self.echo()


def _open_users_log(pattern: str | None) -> BinaryIO:
    """Open the file of NCCL_DEBUG_FILE, or else stdout, as NCCL would have."""
    fields = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
    with suppress(OSError):
        if pattern:
            path = Path(re.sub("%[hp%]", lambda field: fields[field[0]], pattern))
            return path.open("wb", buffering=0)
    return os.fdopen(1, "wb", buffering=0, closefd=False)


@cache
def _log_of(library_path: str) -> _PrivateLog:
    """Return a library's log. A process can have two NCCLs, and each opens its log only once."""
    return _PrivateLog(configured_variables())


def flush_log(library_path: str) -> None:
    _log_of(library_path).echo()


@contextmanager
def recording_transport(library_path: str, world: World) -> Iterator[dict[str, str]]:
    """Yield a dict that, after the block, has the network and the transports of `world`'s ranks.

    The block must make a communicator and use it once, as NCCL connects on first use. What the
    log does not show is `unknown`. Collective.
    """
    log, found = _log_of(library_path), dict[str, str]()
    start, before = log.size, {name: os.environ.get(name) for name in log.variables}
    os.environ.update(log.variables)
    try:
        yield found
    finally:
        log.echo()
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
    text = log.read_from(start).decode(errors="replace")
    found["network"] = world.distinct_values(next(iter(_NETWORK.findall(text)), "unknown").strip())
    used = world.allgather([name for name, sign in _TRANSPORTS.items() if sign.search(text)])
    names = [name for name in _TRANSPORTS if any(name in own for own in used)]
    found["transport"] = "+".join(names) or ("none" if world.size == 1 else "unknown")
