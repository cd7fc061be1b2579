"""What ranks tell the process that launched them, in marked lines on stderr.

Results take this road too, so the launching process alone writes files, and needs no disk in
common with any rank.
"""

import fcntl
import json
import os
import struct
import termios
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Recorder
from allreduce_bench.results.rows import ROW_TYPES, Row

_MARK = "@allreduce-bench@"
# mpirun reads 4 KiB at a time, and may put a tag or another rank's output between two reads.
_PIECE_CHARACTERS = 3000
_LONGEST_WAIT_SECONDS = 1.0


def parse_event(line: str) -> dict[str, Any] | None:
    _, mark, payload = line.partition(_MARK)
    if not mark:
        return None
    try:
        event: dict[str, Any] = json.JSONDecoder().raw_decode(payload)[0]
    except ValueError:
        return None
    return event


class EventSender:
    """A rank's end. Rank 0's is also its Recorder."""

    def __init__(self, descriptor: int = 2) -> None:
        # Our own copy still works while stderr is shut to silence a library.
        self._descriptor = os.dup(descriptor)
        self._pieces = 0

    def send(self, kind: str, **details: object) -> None:
        self._wait_until_read()
        os.write(self._descriptor, f"{_MARK}{json.dumps({'kind': kind, **details})}\n".encode())

    def send_exit(self, exit_code: int, message: str | None = None) -> None:
        self.send("exit", code=exit_code, message=message, pieces=self._pieces)

    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None:
        self._send_record("environment", run_id, facts)

    def add_rows(self, rows: Sequence[Row]) -> None:
        self._send_record("rows", *([row.SCHEMA, asdict(row)] for row in rows))

    def add_findings(self, findings: Sequence[Finding]) -> None:
        self._send_record("findings", *map(asdict, findings))

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None:
        self._send_record("samples", run_id, case, rank, b64encode(seconds.tobytes()).decode())

    def _send_record(self, *record: object) -> None:
        text = b64encode(zlib.compress(json.dumps(record).encode(), 1)).decode()
        for start in range(0, len(text), _PIECE_CHARACTERS):
            end = start + _PIECE_CHARACTERS
            self.send("piece", text=text[start:end], is_last=end >= len(text))
            self._pieces += 1

    def _wait_until_read(self) -> None:
        """With nothing before it in the pipe, a line reaches mpirun in one read."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        with suppress(OSError):
            while time.monotonic() < deadline:
                unread = fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4))
                if not struct.unpack("i", unread)[0]:
                    return
                time.sleep(1e-4)


class RecordReceiver:
    """The launching process's end. A damaged record is never saved, and never goes unnoticed."""

    def __init__(self, recorder: Recorder) -> None:
        self.has_lost_records = False
        self._recorder = recorder
        self._pieces = 0
        self._unfinished: list[str] = []
        self._samples: list[list[Any]] = []

    def take(self, text: str, is_last: bool) -> None:
        self._pieces += 1
        self._unfinished.append(text)
        if not is_last:
            return
        whole, self._unfinished = "".join(self._unfinished), []
        try:
            kind, *record = json.loads(zlib.decompress(b64decode(whole)))
        except (ValueError, zlib.error):
            self.has_lost_records = True
            return
        if kind == "environment":
            self._recorder.add_environment(*record)
        elif kind == "rows":
            self._recorder.add_rows([ROW_TYPES[schema](**values) for schema, values in record])
        elif kind == "findings":
            self._recorder.add_findings([Finding(**values) for values in record])
        else:
            self._samples.append(record)

    def expect(self, pieces: int) -> None:
        if self._pieces < pieces:
            self.has_lost_records = True

    def finish(self) -> None:
        """Samples wait until now, since writing them would take a core from the ranks."""
        for run_id, case, rank, seconds in self._samples:
            self._recorder.add_samples(run_id, case, rank, np.frombuffer(b64decode(seconds)))
