"""The launches that one command asks for, and the journal that lets it resume."""

import json
import random
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from allreduce_bench.results.rows import Row
from allreduce_bench.results.writing import replace_file


class Campaign:
    def __init__(
        self, command: Sequence[str], rank_counts: Sequence[int], repeats: int, csv: Path | None
    ) -> None:
        self._csv = csv
        self._order: list[int] = []
        for _ in range(repeats):
            # Shuffled round by round, so that drift in the machine falls on every count alike.
            self._order += (
                random.sample(rank_counts, len(rank_counts)) if repeats > 1 else rank_counts
            )
        self.total = len(self._order)
        self.finished: list[tuple[str, int]] = []  # run id and exit code, in order
        self._journal = None
        if csv and self.total > 1:
            digest = sha256(json.dumps([*command, rank_counts]).encode()).hexdigest()[:8]
            self._journal = csv.with_name(f"{csv.name}.{digest}.resume")
            if csv.exists():
                self._read_journal(self._journal)

    def remaining(self) -> list[tuple[int, int]]:
        """The place and rank count of each launch still to run."""
        return list(enumerate(self._order))[len(self.finished) :]

    def earlier_rows(self) -> list[Row]:
        if not (self._csv and self.finished):
            return []
        from allreduce_bench.results.reading import read_results

        run_ids = {run_id for run_id, _ in self.finished}
        return [row for row in read_results([self._csv]).rows if row.run_id in run_ids]

    def earlier_exit_codes(self) -> list[int]:
        return [exit_code for _, exit_code in self.finished]

    def mark(self, run_id: str, exit_code: int) -> None:
        self.finished.append((run_id, exit_code))
        if self._journal:
            journal = {"order": self._order, "finished": self.finished}
            replace_file(self._journal, json.dumps(journal).encode())

    def end(self) -> None:
        if self._journal:
            self._journal.unlink(missing_ok=True)

    def _read_journal(self, path: Path) -> None:
        try:
            journal = json.loads(path.read_text())
            order = [int(ranks) for ranks in journal["order"]]
            finished = [(str(run_id), int(code)) for run_id, code in journal["finished"]]
        except (OSError, ValueError, KeyError, TypeError):
            return  # starting afresh repeats work, but loses nothing
        if sorted(order) == sorted(self._order):
            self._order, self.finished = order, finished
