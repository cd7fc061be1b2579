"""Events that ranks send to the process that launched them, as marked lines of JSON on stderr.

Results are sent this way too, so that only the launching process writes files, and it needs no
shared file system. Each record of results is compressed, and split into events of kind `piece`.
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

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Recorder
from allreduce_bench.results.rows import ROW_TYPES, Row

_MARK = "@allreduce-bench@"
# srun passes on 1 KiB at a time and mpirun 4, and a tag or another rank's output may come between.
_PIECE_CHARACTERS = 900
_MAX_WAIT_SECONDS = 1.0


def parse_event(line: str) -> dict[str, object] | None:
    """Return the event in a line of a launcher's output, or None if it holds no intact one."""
    try:
        return dict(json.JSONDecoder().raw_decode(line.partition(_MARK)[2])[0])
    except (ValueError, TypeError):
        return None


class EventSender:
    """Sends a rank's events. On rank 0 it is also the `Recorder` of the results."""

    def __init__(self, descriptor: int = 2) -> None:
        # A duplicate still works while stderr is redirected to silence a library.
        self._descriptor = os.dup(descriptor)
        self._pieces_sent = 0

    def send(self, kind: str, **details: object) -> None:
        self._wait_for_empty_pipe()
        os.write(self._descriptor, f"{_MARK}{json.dumps({'kind': kind, **details})}\n".encode())

    def send_exit(self, exit_code: int, message: str | None = None) -> None:
        self.send("exit", code=exit_code, message=message, pieces=self._pieces_sent)

    def add_environment(self, run_id: str, facts: Mapping[str, object]) -> None:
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
            self._pieces_sent += 1

    def _wait_for_empty_pipe(self) -> None:
        """Wait until mpirun has read all earlier output, so that it reads the next line whole."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        with suppress(OSError):
            while time.monotonic() < deadline:
                unread = fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4))
                if not struct.unpack("i", unread)[0]:
                    return
                time.sleep(1e-4)


class RecordReceiver:
    """Reassembles rank 0's records for `recorder`. A damaged one is noticed, and is not saved."""

    def __init__(self, recorder: Recorder) -> None:
        self.has_lost_records = False
        self._recorder = recorder
        self._pieces_received = 0
        self._partial_record: list[str] = []
        self._samples: list[tuple[str, str, int, str]] = []

    def add_piece(self, text: str, is_last: bool) -> None:
        self._pieces_received += 1
        self._partial_record.append(text)
        if not is_last:
            return
        whole, self._partial_record = "".join(self._partial_record), []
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
            self._samples.append(tuple(record))

    def check_piece_count(self, pieces_sent: int) -> None:
        self.has_lost_records |= self._pieces_received < pieces_sent

    def write_samples(self) -> None:
        """Write the samples. Call this after the ranks end, or it would take a core from them."""
        for run_id, case, rank, seconds in self._samples:
            self._recorder.add_samples(run_id, case, rank, np.frombuffer(b64decode(seconds)))
