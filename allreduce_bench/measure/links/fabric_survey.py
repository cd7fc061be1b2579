"""The course of a survey of all rails, as rank 0 directs it. It knows nothing of ranks."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from allreduce_bench.analysis.links.load import Uplink, uplink_findings
from allreduce_bench.analysis.links.switches import switch_tree
from allreduce_bench.analysis.links.table import LinkTable, Reading, hosts_of
from allreduce_bench.analysis.links.verdict import LinkStandard, LinkVerdict
from allreduce_bench.measure.links.load_survey import LoadSurvey
from allreduce_bench.measure.links.pair_survey import PairSurvey
from allreduce_bench.measure.links.rounds import Procedure, Round
from allreduce_bench.results.findings import Finding

# Measures a round on each of some rails, and returns their readings. Both are by rail's index.
MeasureRounds = Callable[[Mapping[int, Round]], Mapping[int, list[Reading]]]
_Result = TypeVar("_Result")


class FabricSurvey:
    """Measures the pairs of each rail, confirms the suspects, and loads the main rails.

    The constructor does all that. `rails` are their empty tables. `seed` chooses the sample.
    """

    def __init__(
        self,
        rails: Sequence[LinkTable],
        standard: LinkStandard,
        measure: MeasureRounds,
        say: Callable[[str], None],
        seed: str,
    ) -> None:
        self._standard, self._measure, chance = standard, measure, random.Random(seed)
        self.rounds = 0
        surveys = [PairSurvey(rail, chance) for rail in rails]
        trees = (switch_tree(standard.topology, rail.names) for rail in rails)
        self._run_together(dict(enumerate(map(PairSurvey.first_rounds, surveys, trees))))
        first = LinkVerdict([survey.table for survey in surveys], standard)
        confirmations = (
            s.confirm(r.rejudge, say) for s, r in zip(surveys, first.rails, strict=True)
        )
        self._run_together(dict(enumerate(confirmations)))
        self.tables = [survey.table for survey in surveys]
        verdict = self.verdict()
        loads = {
            number: LoadSurvey(rail, chance)
            for number, rail in enumerate(verdict.rails)
            if rail in verdict.main_rails
        }
        found = self._run_together({number: load.measure() for number, load in loads.items()})
        self.uplinks: list[Uplink] = [one for load in loads.values() for one in load.uplinks]
        found.append(list(uplink_findings(self.uplinks, hosts_of(rails), standard.tolerance)))
        self.load_findings = worst_slowdown_only([one for own in found for one in own])

    def verdict(self) -> LinkVerdict:
        return LinkVerdict(self.tables, self._standard)

    def _run_together(self, procedures: Mapping[int, Procedure[_Result]]) -> list[_Result]:
        """Run a procedure on each rail, a round of each at a time, and return their results."""
        results: dict[int, _Result] = {}
        readings: Mapping[int, list[Reading]] | None = None
        while True:
            rounds = {}
            for rail in sorted(procedures.keys() - results.keys()):
                try:
                    own = procedures[rail]
                    rounds[rail] = next(own) if readings is None else own.send(readings[rail])
                except StopIteration as end:
                    results[rail] = end.value
            if not rounds:
                return [results[rail] for rail in procedures]
            readings = self._measure(rounds)
            self.rounds += 1


def worst_slowdown_only(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings of several rails, with the worst slowdown standing for them all."""
    slowdowns = [found for found in findings if found.check == "bisection"]
    worst = sorted(slowdowns, key=lambda found: found.value or 0)[-1:]
    return [*(found for found in findings if found.check != "bisection"), *worst]
