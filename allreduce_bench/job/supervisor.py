"""Runs one launcher to its end: passes its output on, and gives every ending one message."""

import os
import selectors
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from allreduce_bench.errors import EXIT_JOB_FAILED
from allreduce_bench.job.console import Console
from allreduce_bench.job.events import RecordReceiver, parse_event
from allreduce_bench.job.hostfile import Host
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.job.roll_call import ANSWER_SECONDS
from allreduce_bench.job.watchdog import HEARTBEAT_SECONDS
from allreduce_bench.results.finding_files import unfinished
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Recorder
from allreduce_bench.world.progress import STARTING, Position, describe_hang, name_ranks

_LINGER_SECONDS = 8.0
_PROBE_SECONDS = 10.0


class Supervisor:
    def __init__(
        self,
        launch_command: LaunchCommand,
        ranks: int,
        timeout: float,
        console: Console,
        recorder: Recorder,
    ) -> None:
        self.error: str | None = None  # the message that ended the job
        self._recorder = recorder
        self._records = RecordReceiver(recorder)
        self._launch_command = launch_command
        self._timeout = timeout
        self._console = console
        self._hosts: list[str | None] = [None] * ranks
        self._pids: dict[int, int] = {}
        self._waiting: dict[int, tuple[float, Position]] = {}  # when each last said so, and where
        self._expired_at: float | None = None
        self._where = STARTING
        self._exit_code: int | None = None
        self._deadline = time.monotonic() + timeout + ANSWER_SECONDS
        self._reports = launch_command.reports()

    def run(self, program: Sequence[str], seconds: float) -> int:
        """After `seconds` the job is ended, even if it makes progress."""
        self._end_by = time.monotonic() + seconds
        try:
            with self._launch_command.started(len(self._hosts), program) as process:
                timed_out = not self._relay(process)
        finally:
            self._records.finish()
        self._console.status("")
        if self._exit_code is None:
            if timed_out and time.monotonic() > self._end_by:
                cause = f"it was ended after {seconds:.0f} s, during {self._where}"
            else:
                cause = self._explain(timed_out, process.returncode)
            self._end_with(cause, EXIT_JOB_FAILED)
            return EXIT_JOB_FAILED
        if self._records.has_lost_records:
            self._end_with(
                "some results were lost or garbled on their way through "
                f"{self._launch_command.name}, and are not saved. Drop any --mpi-args that filter "
                "or reformat the ranks' output",
                EXIT_JOB_FAILED,
            )
            return EXIT_JOB_FAILED
        if self._exit_code == 0:
            self._show_reports()
        return self._exit_code

    def _end_with(self, message: str, exit_code: int) -> None:
        self.error = message
        self._console.error(message, exit_code)
        failed = Finding("run", "fail", message)
        self._recorder.add_findings(
            [failed if exit_code == EXIT_JOB_FAILED else unfinished(message)]
        )

    def _relay(self, process: "subprocess.Popen[bytes]") -> bool:
        """Handle the launcher's output until it ends (True) or the deadline passes (False)."""
        assert process.stdout and process.stderr
        unfinished = {process.stdout.fileno(): b"", process.stderr.fileno(): b""}
        with selectors.DefaultSelector() as selector:
            for descriptor in unfinished:
                selector.register(descriptor, selectors.EVENT_READ)
            while selector.get_map():
                ready = selector.select(1.0)
                if not ready and process.poll() is not None:
                    break  # only an orphan still holds the pipes
                for key, _ in ready:
                    chunk = os.read(key.fd, 1 << 16)
                    *lines, unfinished[key.fd] = (unfinished[key.fd] + chunk).split(b"\n")
                    if not chunk:
                        selector.unregister(key.fd)
                        lines = [rest for rest in [unfinished[key.fd]] if rest]
                    for line in lines:
                        text = line.decode(errors="replace").rstrip("\r")
                        self._take_line(text, key.fd == process.stdout.fileno())
                if time.monotonic() > min(self._deadline, self._end_by):
                    return False
        return True

    def _take_line(self, line: str, is_stdout: bool) -> None:
        if event := parse_event(line):
            self._take_event(event)
        elif self._reports.take(line, is_stdout):
            return
        elif is_stdout and not self._reports.has_taken_over_stdout:
            self._console.say(line)
        elif not self._exit_code:
            self._console.aside(line)

    def _take_event(self, event: dict[str, Any]) -> None:
        kind = event["kind"]
        if kind == "started":
            self._hosts[event["rank"]] = event["host"]
            self._pids[event["pid"]] = event["rank"]
        elif kind == "phase":
            self._where = event["where"]
            self._console.status(event["status"])
        elif kind == "piece":
            self._records.take(event["text"], event["is_last"])
        elif kind == "waiting":
            self._waiting[event["rank"]] = (time.monotonic(), Position(*event["position"]))
            if event["expired"] and not self._expired_at:
                self._expired_at = time.monotonic()
        elif kind == "exit" and self._exit_code is None:
            self._exit_code = event["code"]
            self._records.expect(event["pieces"])
            self._deadline = time.monotonic() + _LINGER_SECONDS
            if event["message"]:
                self._end_with(event["message"], event["code"])
        if self._exit_code is None:
            # The ranks' watchdogs act first. This is for when all of them are frozen.
            patience = self._timeout + 4 * HEARTBEAT_SECONDS
            self._deadline = time.monotonic() + (_LINGER_SECONDS if self._expired_at else patience)

    def _explain(self, timed_out: bool, status: int) -> str:
        unstarted = [rank for rank, host in enumerate(self._hosts) if host is None]
        if unstarted and (timed_out or self._expired_at):
            return (
                f"no progress for {self._timeout:g} s during {STARTING}: "
                f"{name_ranks(unstarted, self._hosts)} never started{self._unreachable_hosts()}. "
                "Check that ssh reaches each host without a prompt, that no firewall is between "
                "them, and that Python is at the same path on all"
            )
        if self._expired_at:
            since = self._expired_at - ANSWER_SECONDS
            heard = {rank: place for rank, (when, place) in self._waiting.items() if when > since}
            return describe_hang(heard, self._hosts)
        if timed_out:
            silent = name_ranks(range(min(2, len(self._hosts))), self._hosts)
            return f"no progress during {self._where}: {silent} stopped answering"
        if lost := self._reports.lost_rank(self._pids):
            how = f"was killed by signal {lost.signal}" if lost.signal else "ended"
            return (
                f"{name_ranks([lost.rank], self._hosts)} {how} during {self._where}. Look in that "
                "host's kernel log for a crash or the out-of-memory killer"
            )
        self._show_reports()
        ending = f"{self._launch_command.name} ended with status {status} during {self._where}"
        return f"{ending}. {self._console.refer_to_output()}"

    def _show_reports(self) -> None:
        for line in self._reports.lines:
            self._console.aside(line)

    def _unreachable_hosts(self) -> str:
        """One unreachable host keeps every rank from starting, so try each host alone."""
        started = {host.split(".")[0] for host in self._hosts if host}
        doubtful = [
            host for host in self._launch_command.hosts if host.name.split(".")[0] not in started
        ]
        if not started:
            with ThreadPoolExecutor(32) as pool:
                answers = list(pool.map(self._answers, doubtful))
            doubtful = [host for host, ok in zip(doubtful, answers, strict=True) if not ok]
        names = ", ".join(host.name for host in doubtful)
        return f", and nothing ran on {names}" if names else ""

    def _answers(self, host: Host) -> bool:
        with replace(self._launch_command, hosts=[host]).started(1, ["true"]) as process:
            try:
                process.communicate(timeout=min(self._timeout, _PROBE_SECONDS))
            except subprocess.TimeoutExpired:
                return False
            return process.returncode == 0
