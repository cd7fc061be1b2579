"""The launches that one command asks for, and the journal that lets it resume."""

import glob
import json
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK, BadInput
from allreduce_bench.host import own_facts
from allreduce_bench.job.console import Console
from allreduce_bench.job.hostfile import Host
from allreduce_bench.job.varying import Settings
from allreduce_bench.results.files import remove_drafts, replace_file
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.locks import Lock
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.results.rows import Row, new_run_id

# A nightly job must not take yesterday's launches for its own.
_FRESH_HOURS = 12


class PlannedLaunch(NamedTuple):
    ranks: int
    settings: Settings


@dataclass
class _Journal:
    order: list[int]  # each launch's place in the campaign's list
    setup: str = ""  # a digest of what the command line does not say
    finished: dict[str, int] = field(default_factory=dict)  # exit codes by run id, in order
    running: str | None = None
    findings: list[Finding] = field(default_factory=list)
    campaign: str = field(default_factory=new_run_id)  # in the metadata of each of its launches


class Campaign:
    def __init__(
        self,
        command: Sequence[str],
        launches: Sequence[PlannedLaunch],
        repeats: int,
        hosts: Sequence[Host] = (),
    ) -> None:
        order, places = list[int](), range(len(launches))
        for _ in range(repeats):
            # Shuffled round by round, so that drift in the machine falls on all alike.
            order += random.sample(places, len(places)) if repeats > 1 else places
        self.total = len(order)
        self._name, self._hosts, self._launches = _digest([*command, launches]), hosts, launches
        self._journal = _Journal(order)
        self._path: Path | None = None
        self._lock: Lock | None = None

    @property
    def exit_codes(self) -> list[int]:
        return list(self._journal.finished.values())

    def resume(self, files: ResultFiles, console: Console) -> None:
        """Keep a journal from now on, and take up what the same command left unfinished."""
        csv, files.campaign = files.outputs.csv_file, self._journal.campaign
        if not csv or self.total == 1:
            return
        self._path, facts = self._claim_a_journal(csv), own_facts()
        self._journal.setup = _digest([facts.versions, facts.settings, repr(self._hosts)])
        if not self._path.exists():
            return
        try:
            self._journal, rows = self._read_journal(self._path, csv)
        except _Stale as reason:
            console.warn(f"starting afresh, as the journal {self._path} {reason}")
            return
        console.aside(f"Resuming: {len(self.exit_codes)} of {self.total} launches are done")
        for finding in self._journal.findings:
            if finding.fails:
                console.say(f"{finding.status.upper()}: in an earlier launch, {finding}")
        files.rows += rows
        files.replaces, files.campaign = self._journal.running, self._journal.campaign
        files.add_findings(self._journal.findings)

    def _claim_a_journal(self, csv: Path) -> Path:
        """Lock a journal that no running command has, so that equal commands do not share one."""
        stem = f"{csv.name}.{self._name}"
        left_over = sorted(csv.parent.glob(f"{glob.escape(stem)}*.resume"))
        new = (csv.with_name(f"{stem}{f'-{n}' if n > 1 else ''}.resume") for n in count(1))
        for path in chain(left_over, new):
            self._lock = Lock(path)
            if self._lock.acquire():
                break
        return path

    def remaining(self) -> list[PlannedLaunch]:
        return [self._launches[i] for i in self._journal.order[len(self._journal.finished) :]]

    def finished(self) -> dict[str, PlannedLaunch]:
        """By run id."""
        places = zip(self._journal.finished, self._journal.order, strict=False)
        return {run_id: self._launches[place] for run_id, place in places}

    def start_launch(self) -> str:
        run_id = self._journal.running = new_run_id()
        self._save()
        return run_id

    def finish_launch(self, exit_code: int, findings_so_far: Sequence[Finding]) -> None:
        journal = self._journal
        assert journal.running
        journal.finished[journal.running] = exit_code
        journal.running, journal.findings = None, list(dict.fromkeys(findings_so_far))
        self._save()

    def end(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
            remove_drafts(self._path)

    def release(self) -> None:
        """Let another command take up the journal, if one is left."""
        if self._lock:
            self._lock.release()

    def _save(self) -> None:
        if self._path:
            replace_file(self._path, json.dumps(asdict(self._journal)).encode())

    def _read_journal(self, path: Path, csv: Path) -> tuple[_Journal, list[Row]]:
        from allreduce_bench.results.reading import read_results

        try:
            saved = _Journal(**json.loads(path.read_text()))
            saved.findings = [Finding(**values) for values in saved.findings]  # type: ignore[arg-type]
            is_ours = sorted(saved.order) == sorted(self._journal.order)
            measured = {
                run_id
                for run_id, exit_code in saved.finished.items()
                if exit_code in (EXIT_OK, EXIT_FAULT_FOUND)
            }
        except (OSError, ValueError, TypeError, AttributeError):
            raise _Stale("cannot be read") from None
        if time.time() - path.stat().st_mtime > _FRESH_HOURS * 3600:
            raise _Stale(f"is over {_FRESH_HOURS} hours old")
        if not is_ours or saved.setup != self._journal.setup:
            raise _Stale("is of other hosts, settings or versions")
        rows = []
        with suppress(BadInput):  # the CSV is gone, or has no rows
            rows = [row for row in read_results([csv]).rows if row.run_id in saved.finished]
        if measured - {row.run_id for row in rows}:
            raise _Stale(f"names launches that {csv} does not hold")
        return saved, rows


class _Stale(Exception):
    """Starting afresh repeats work, but loses nothing."""


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:8]
