"""Watching a launcher that we started."""

import os
import selectors
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from subprocess import Popen, TimeoutExpired

from allreduce_bench.errors import EXIT_JOB_FAILED
from allreduce_bench.job.console import Console
from allreduce_bench.job.events import RecordReceiver, parse_event
from allreduce_bench.job.hostfile import Host
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.job.roll_call import ANSWER_SECONDS
from allreduce_bench.job.watchdog import HEARTBEAT_SECONDS
from allreduce_bench.results.finding_files import unfinished_finding
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Recorder
from allreduce_bench.world.progress import STARTING, Position, describe_hang, name_ranks

_EXIT_SECONDS = 8.0  # for the launcher to exit once the job has ended
_PROBE_SECONDS = 10.0  # for one host to run `true`


class Supervisor:
    """Runs one launch, relays its output and results, and explains a failure in one message."""

    def __init__(
        self, command: LaunchCommand, ranks: int, timeout: float, console: Console, files: Recorder
    ) -> None:
        self.error: str | None = None  # the message that ended the job
        self._command, self._timeout, self._console = command, timeout, console
        self._recorder, self._records = files, RecordReceiver(files)
        self._messages = command.messages_type()
        self._hosts: list[str | None] = [None] * ranks  # by rank, once it has started
        self._ranks_by_pid: dict[int, int] = {}
        self._waiting: dict[int, tuple[float, Position]] = {}  # each rank's last report, with time
        self._expired_at: float | None = None  # when a rank's watchdog first timed out
        self._phase = STARTING
        self._exit_code: int | None = None  # as a rank has reported it
        self._deadline = time.monotonic() + timeout + ANSWER_SECONDS

    def run(self, program: Sequence[str], time_limit: float) -> int:
        """Run the job for at most `time_limit` seconds, and return its exit code."""
        end_by = time.monotonic() + time_limit
        try:
            with self._command.start(len(self._hosts), program) as process:
                timed_out = not self._relay_output(process, end_by)
        finally:
            self._records.write_samples()
        self._console.status("")
        if self._exit_code is None:
            if timed_out and time.monotonic() > end_by:
                return self._fail(f"it was ended after {time_limit:.0f} s, during {self._phase}")
            return self._fail(self._explain_failure(timed_out, process.returncode))
        if self._records.has_lost_records:
            return self._fail(
                f"some results were lost or garbled on their way through {self._command.name}, and "
                "are not saved. Drop any --mpi-args that filter or reformat the ranks' output"
            )
        if self._exit_code == 0:
            self._print_launcher_messages()
        return self._exit_code

    def _fail(self, message: str, exit_code: int = EXIT_JOB_FAILED) -> int:
        """Print the error that ended the job, record it as a finding, and return `exit_code`."""
        self.error = message
        self._console.error(message, exit_code)
        crashed = exit_code == EXIT_JOB_FAILED
        finding = Finding("run", "fail", message) if crashed else unfinished_finding(message)
        self._recorder.add_findings([finding])
        return exit_code

    def _relay_output(self, process: Popen[bytes], end_by: float) -> bool:
        """Handle the launcher's output until it ends (True) or a deadline passes (False)."""
        assert process.stdout and process.stderr
        partial_lines = {process.stdout.fileno(): b"", process.stderr.fileno(): b""}
        with selectors.DefaultSelector() as selector:
            for descriptor in partial_lines:
                selector.register(descriptor, selectors.EVENT_READ)
            while selector.get_map():
                ready = selector.select(1.0)
                if not ready and process.poll() is not None:
                    break  # Only an orphaned process still holds the pipes open.
                for key, _ in ready:
                    chunk = os.read(key.fd, 1 << 16)
                    *lines, partial_lines[key.fd] = (partial_lines[key.fd] + chunk).split(b"\n")
                    if not chunk:
                        selector.unregister(key.fd)
                        lines = [partial_lines[key.fd]] if partial_lines[key.fd] else []
                    for line in lines:
                        text = line.decode(errors="replace").rstrip("\r")
                        self._handle_line(text, key.fd == process.stdout.fileno())
                if time.monotonic() > min(self._deadline, end_by):
                    return False
        return True

    def _handle_line(self, line: str, is_stdout: bool) -> None:
        """Treat a line as an event, as a message of the launcher, or else as output to print."""
        if event := parse_event(line):
            self._handle_event(event)
        elif self._messages.capture(line, is_stdout):
            return
        elif is_stdout and not self._messages.is_writing_to_stdout:
            self._console.say(line)
        elif not self._exit_code:
            self._console.say_on_stderr(line)

    def _handle_event(self, event: dict[str, object]) -> None:
        """Record what a rank reports. Any event, such as a heartbeat, also moves the deadline."""
        now = time.monotonic()
        match event:
            case {"kind": "started", "rank": int(rank), "host": str(host), "pid": int(pid)}:
                self._hosts[rank], self._ranks_by_pid[pid] = host, rank
            case {"kind": "phase", "where": str(phase), "status": str(status)}:
                self._phase = phase
                self._console.status(status)
            case {"kind": "piece", "text": str(text), "is_last": bool(is_last)}:
                self._records.add_piece(text, is_last)
            case {"kind": "waiting", "rank": int(rank), "position": list(position)}:
                self._waiting[rank] = (now, Position(*position))
                if event["expired"] and not self._expired_at:
                    self._expired_at = now
            case {"kind": "exit", "code": int(code), "pieces": int(n)} if self._exit_code is None:
                self._exit_code, self._deadline = code, now + _EXIT_SECONDS
                self._records.check_piece_count(n)
                if event["message"]:
                    self._fail(str(event["message"]), code)
        if self._exit_code is None:
            # The ranks' watchdogs time out first. This deadline is for when all of them are frozen.
            allowed = _EXIT_SECONDS if self._expired_at else self._timeout + 4 * HEARTBEAT_SECONDS
            self._deadline = time.monotonic() + allowed

    def _explain_failure(self, timed_out: bool, status: int) -> str:
        """Return the message for a job that ended without any rank reporting why."""
        unstarted = [rank for rank, host in enumerate(self._hosts) if host is None]
        if unstarted and (timed_out or self._expired_at):
            names = ", ".join(host.name for host in self._unreachable_hosts())
            return (
                f"no progress for {self._timeout:g} s during {STARTING}: "
                f"{name_ranks(unstarted, self._hosts)} never started"
                f"{names and f', and nothing ran on {names}'}. Check that ssh reaches each host "
                "without a prompt, that no firewall is between them, and that Python is at the "
                "same path on all"
            )
        if self._expired_at:
            since = self._expired_at - ANSWER_SECONDS
            recent = {rank: place for rank, (when, place) in self._waiting.items() if when > since}
            return describe_hang(recent, self._hosts)
        if timed_out:  # Only ranks 0 and 1 send heartbeats.
            silent = name_ranks(range(min(2, len(self._hosts))), self._hosts)
            return f"no progress during {self._phase}: {silent} stopped answering"
        if lost := self._messages.lost_rank(self._ranks_by_pid):
            how = f"was killed by signal {lost.signal}" if lost.signal else "ended"
            return (
                f"{name_ranks([lost.rank], self._hosts)} {how} during {self._phase}. Look in that "
                "host's kernel log for a crash or the out-of-memory killer"
            )
        self._print_launcher_messages()
        ending = f"{self._command.name} ended with status {status} during {self._phase}"
        return f"{ending}. {self._console.refer_to_output()}"

    def _print_launcher_messages(self) -> None:
        for line in self._messages.lines:
            self._console.say_on_stderr(line)

    def _unreachable_hosts(self) -> list[Host]:
        """Return the hosts that kept the job from starting."""
        hosts, started = self._command.hosts, set(filter(None, self._hosts))
        if started:
            return [host for host in hosts if host.name not in started]
        # One unreachable host can keep every rank from starting, so try each host alone.
        with ThreadPoolExecutor(32) as pool:
            responses = pool.map(self._host_responds, hosts)
        return [host for host, responds in zip(hosts, responses, strict=True) if not responds]

    def _host_responds(self, host: Host) -> bool:
        with replace(self._command, hosts=[host]).start(1, ["true"]) as process:
            try:
                process.communicate(timeout=min(self._timeout, _PROBE_SECONDS))
            except TimeoutExpired:
                return False
            return process.returncode == 0
