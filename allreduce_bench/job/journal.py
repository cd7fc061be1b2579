"""The record of a campaign's progress, from which the same command resumes when interrupted."""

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
from allreduce_bench.results.files import Lock, remove_stale_temp_files, replace_file
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.results.rows import Row, new_run_id

_MAX_AGE_HOURS = 12  # A nightly job must not resume yesterday's launches.


class PlannedLaunch(NamedTuple):
    ranks: int
    variables: dict[str, str]  # from --vary; an empty value unsets one


@dataclass
class _JournalContent:
    order: list[int]  # indices into the list of launches, in the order in which they run
    setup: str = ""  # a digest of the hosts, variables and versions
    finished: dict[str, int] = field(default_factory=dict)  # exit codes by run id, in order
    running: str | None = None  # a run id
    findings: list[Finding] = field(default_factory=list)
    campaign: str = field(default_factory=new_run_id)  # saved in each launch's metadata


class _StaleJournal(Exception):
    """A saved journal cannot be trusted. Starting afresh repeats work, but loses nothing."""


class Journal:
    """The order of a campaign's launches, and which are done. It is saved beside the CSV."""

    def __init__(
        self, command: list[str], launches: list[PlannedLaunch], repeats: int, hosts: Sequence[Host]
    ) -> None:
        order, indices = list[int](), range(len(launches))
        for _ in range(repeats):
            # Each round is shuffled, so that drift in the machine affects all launches alike.
            order += random.sample(indices, len(indices)) if repeats > 1 else indices
        self.launches, self.total = launches, len(order)
        self._name, self._hosts = _digest([*command, launches]), hosts
        self._content = _JournalContent(order)
        self._path: Path | None = None
        self._lock: Lock | None = None

    @property
    def exit_codes(self) -> list[int]:
        return list(self._content.finished.values())

    def resume(self, files: ResultFiles, console: Console) -> None:
        """Start saving the journal, and load the progress of an earlier run of the same command."""
        csv, files.campaign = files.outputs.csv_file, self._content.campaign
        if not csv or self.total == 1:
            return
        self._path, facts = self._lock_unused_path(csv), own_facts()
        self._content.setup = _digest([facts.versions, facts.settings, repr(self._hosts)])
        if not self._path.exists():
            return
        try:
            self._content, rows = self._load(self._path, csv)
        except _StaleJournal as reason:
            console.warn(f"starting afresh, because the journal {self._path} {reason}")
            return
        console.say_on_stderr(f"Resuming: {len(self.exit_codes)} of {self.total} launches done")
        for finding in self._content.findings:
            if finding.fails:
                console.say(f"{finding.status.upper()}: in an earlier launch, {finding}")
        files.rows += rows
        files.replaces, files.campaign = self._content.running, self._content.campaign
        files.add_findings(self._content.findings)

    def remaining_launches(self) -> list[PlannedLaunch]:
        return [self.launches[i] for i in self._content.order[len(self._content.finished) :]]

    def finished(self) -> list[tuple[str, PlannedLaunch]]:
        """Return the launches that are done, each with its run id."""
        launches = (self.launches[i] for i in self._content.order)
        return list(zip(self._content.finished, launches, strict=False))

    def start_launch(self) -> str:
        """Record that the next launch has started, and return its new run id."""
        run_id = self._content.running = new_run_id()
        self._save()
        return run_id

    def finish_launch(self, exit_code: int, findings_so_far: Sequence[Finding]) -> None:
        content = self._content
        assert content.running
        content.finished[content.running] = exit_code
        content.running, content.findings = None, list(dict.fromkeys(findings_so_far))
        self._save()

    def delete(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
            remove_stale_temp_files(self._path)

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _lock_unused_path(self, csv: Path) -> Path:
        """Lock and return a path that is not in use, as the same command may be running twice."""
        stem = f"{csv.name}.{self._name}"
        left_over = sorted(csv.parent.glob(f"{glob.escape(stem)}*.resume"))
        new = (csv.with_name(f"{stem}{f'-{n}' if n > 1 else ''}.resume") for n in count(1))
        for path in chain(left_over, new):
            self._lock = Lock(path)
            if self._lock.acquire():
                break
        return path

    def _save(self) -> None:
        if self._path:
            replace_file(self._path, json.dumps(asdict(self._content)).encode())

    def _load(self, path: Path, csv: Path) -> tuple[_JournalContent, list[Row]]:
        """Return a saved journal and the rows of its finished launches, or raise if it is stale."""
        from allreduce_bench.results.reading import read_results

        try:
            saved = _JournalContent(**json.loads(path.read_text()))
            saved.findings = [Finding(**values) for values in saved.findings]  # type: ignore[arg-type]
            has_same_launches = sorted(saved.order) == sorted(self._content.order)
            codes = saved.finished.items()
            measured = {run_id for run_id, code in codes if code in (EXIT_OK, EXIT_FAULT_FOUND)}
        except (OSError, ValueError, TypeError, AttributeError):
            raise _StaleJournal("cannot be read") from None
        if time.time() - path.stat().st_mtime > _MAX_AGE_HOURS * 3600:
            raise _StaleJournal(f"is over {_MAX_AGE_HOURS} hours old")
        if not has_same_launches or saved.setup != self._content.setup:
            raise _StaleJournal("was written for other hosts, settings or versions")
        rows = []
        with suppress(BadInput):  # The CSV is gone, or has no rows.
            rows = [row for row in read_results([csv]).rows if row.run_id in saved.finished]
        if measured - {row.run_id for row in rows}:
            raise _StaleJournal(f"lists launches whose rows are not in {csv}")
        return saved, rows


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:8]
