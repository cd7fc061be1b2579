"""The search and the proof, on a made-up cluster that reads Open MPI's rules."""

import itertools
import json
import random
import subprocess
from pathlib import Path

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.tune.folder import Folder
from allreduce_bench.tune.goals import WHOLE, Goal, sweep, sweeps_around
from allreduce_bench.tune.launches import Outcome
from allreduce_bench.tune.libraries import open_mpi
from allreduce_bench.tune.libraries.base import Site
from allreduce_bench.tune.tuning import Tuning

SIZES = [1 << power for power in range(8, 24)]
RULES = "OMPI_MCA_coll_tuned_dynamic_rules_filename"
RING, RABENSEIFNER = 4, 6


def ring_wins_when_large(algorithm, size, is_proof):
    if algorithm == RING:
        return 1 / 3 if size >= 1 << 18 else 3
    return 1.5 if algorithm else 1


class MadeUpLaunches:
    """`slowdown` gives an algorithm's time over the default's, or how its launch ends."""

    def __init__(self, slowdown, seed, noise, seconds, present):
        self._slowdown, self._random, self._noise = slowdown, random.Random(seed), noise
        self._seconds, self._present, self.out = seconds, present, ""

    def seconds_left(self):
        return self._seconds

    def say(self, line=""):
        self.out += line + "\n"

    show = say

    def all_can_read(self, path):
        return path.exists()

    def run(self, goal, settings, seconds=None, to_beat=None, saved_as=None):
        self._seconds -= 1
        sizes = [WHOLE] if goal.is_whole else map(int, goal.arguments[-1].split(","))
        times = {}
        for size in sizes:
            algorithm = algorithm_at({**self._present, **settings}, size or 1 << 20)
            factor = self._slowdown(algorithm, size, bool(saved_as))
            if isinstance(factor, Outcome):
                return factor
            times[size] = (50 + size / 100) * factor * self._random.lognormvariate(0, self._noise)
        return Outcome(times, 1)


def algorithm_at(settings, size, ranks=3):
    if RULES not in settings:
        return 0
    by_ranks = open_mpi.parse_rules(Path(settings[RULES]))[2]
    rules = by_ranks[max(least for least in by_ranks if least <= ranks)]
    return rules[max(least for least in rules if least <= size)][0]


def sourced(script):
    program = "import json, os; print(json.dumps(dict(os.environ)))"
    shell = ["sh", "-c", '. "$0" && exec python3 -c "$1"', script, program]
    found = json.loads(subprocess.run(shell, capture_output=True, check=True).stdout)
    return {name: value for name, value in found.items() if name.startswith("OMPI_MCA_coll")}


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setattr(open_mpi, "find_program", lambda name: None)

    def tune(slowdown, seed=0, noise=0.03, seconds=1000, present=None, goals=None, whole=None):
        for name, value in (present or {}).items():
            monkeypatch.setenv(name, value)
        path = tmp_path / "it's $(tuned)"
        if not present:
            (path / "env.sh").unlink(missing_ok=True)
        folder = Folder(path)
        launches = MadeUpLaunches(slowdown, seed, noise, seconds, present or {})
        library = open_mpi.OpenMpi(Site("Open MPI 4.1.8", 3, 3, folder.write_file))
        launches.findings, launches.script = [], folder.script
        Tuning(library, launches, folder, launches.findings).run(
            goals or [sweep("allreduce", SIZES)], whole
        )
        folder.remove_drafts()
        return launches

    return tune


def test_the_rules_change_the_sizes_that_gain_and_a_second_run_claims_nothing(tune):
    first = tune(ring_wins_when_large)
    settings = sourced(first.script)
    chosen = {size: algorithm_at(settings, size) for size in (0, (1 << 18) - 1, 1 << 18, 1 << 40)}
    assert [*chosen.values()] == [0, 0, RING, RING]
    assert [algorithm_at(settings, 1 << 20, ranks) for ranks in (2, 4)] == [0, 0]
    assert first.findings[-1].value == pytest.approx(3, rel=0.1)
    assert "non-commutative" in first.out and "non-commutative" in first.script.read_text()
    with pytest.raises(BadInput, match="would be lost"):
        Folder(first.script.parent)
    assert len(list(first.script.parent.glob("*.rules"))) == 1

    second = tune(ring_wins_when_large, seed=1, present=settings)
    assert "the present settings are already best" in second.out and "TUNED" not in second.out
    assert sourced(second.script) == settings and Path(settings[RULES]).exists()
    assert "non-commutative" in second.script.read_text()


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        (SIZES[:4], [RABENSEIFNER, RABENSEIFNER, RING, RING]),
        (SIZES[10:13], [0, RABENSEIFNER, RABENSEIFNER, RING]),
    ],
)
def test_a_second_run_keeps_the_rules_above_the_sizes_that_it_measured(tune, sizes, wanted):
    def slowdown(algorithm, size, is_proof):
        return 0.1 if algorithm == RABENSEIFNER else 1

    present = sourced(tune(ring_wins_when_large).script)
    second = sourced(tune(slowdown, present=present, goals=[sweep("allreduce", sizes)]).script)
    seen = (1024, sizes[-1], 1 << 20, (1 << 20) + 1)
    assert [algorithm_at(second, size) for size in seen] == wanted


def test_noise_alone_is_seldom_a_gain(tune):
    claims = [tune(lambda *_: 1, seed, noise=0.3).findings[-1].value for seed in range(40)]
    assert sum(map(bool, claims)) <= 1


def test_a_gain_that_the_proof_does_not_repeat_is_dropped(tune):
    ended = tune(lambda algorithm, size, is_proof: 1 if is_proof or not algorithm else 0.5)
    assert ": dropped" in ended.out and "TUNED" not in ended.out
    assert sourced(ended.script) == {}


@pytest.mark.parametrize("factors", [[0.05, 3, 0.2, 2, 0.5], [0.5, 1.4, 0.6, 1.3, 0.9]])
def test_a_proof_too_noisy_to_rule_out_a_gain_does_not_call_the_defaults_best(tune, factors):
    in_proof = itertools.cycle(factors)

    def slowdown(algorithm, size, is_proof):
        return 1 if not algorithm else next(in_proof) if is_proof else 0.5

    ended = tune(slowdown, goals=[sweep("allreduce", [1024])])
    assert "too noisy to say" in ended.out and ended.findings[-1].status == "warn"


@pytest.mark.parametrize("sizes", [SIZES, [1024]])
def test_rules_that_are_ignored_are_not_called_the_best(tune, sizes):
    ended = tune(lambda *_: 1, goals=[sweep("allreduce", sizes)])
    assert "may have been ignored" in ended.out and "already best" not in ended.out
    assert ended.findings[-1].status == "warn"


@pytest.mark.parametrize(("code", "how"), [(1, "gives a WRONG result"), (3, "does not finish")])
def test_a_fast_candidate_that_fails_is_dropped(tune, code, how):
    def slowdown(algorithm, size, is_proof):
        if algorithm == RABENSEIFNER:
            return Outcome({256: 1e-3}, 1, code, "at 1 MiB") if size == 1 << 20 else 0.01
        return ring_wins_when_large(algorithm, size, is_proof)

    ended = tune(slowdown)
    assert f"rabenseifner is dropped, as it {how}" in ended.out
    assert {algorithm_at(sourced(ended.script), size) for size in SIZES} == {0, RING}


def test_a_choice_that_fails_in_its_proof_writes_nothing(tune):
    def slowdown(algorithm, size, is_proof):
        if algorithm and is_proof:
            return Outcome({}, 1, 1, "a wrong sum")
        return ring_wins_when_large(algorithm, size, is_proof)

    ended = tune(slowdown)
    assert (exit_code_of(ended.findings), ended.script.exists()) == (1, False)
    assert not any(ended.script.parent.iterdir())


@pytest.mark.parametrize("seconds", range(1, 10))
def test_a_budget_that_ends_the_search_is_no_pass(tune, seconds):
    ended = tune(lambda algorithm, *_: 2 if algorithm else 1, seconds=seconds)
    assert exit_code_of(ended.findings) == 1 and "Raise --budget" in ended.out
    assert ended.seconds_left() >= 0
    assert "allreduce needs about 0:25" in ended.out  # launches of a second each


@pytest.mark.parametrize("whole_gains", [True, False])
def test_a_workload_must_gain_as_a_whole(tune, whole_gains):
    def slowdown(algorithm, size, is_proof):
        if size == WHOLE:
            return 0.5 if algorithm and whole_gains else 1
        return ring_wins_when_large(algorithm, size, is_proof)

    goals = sweeps_around({("allreduce", 3000): 50, ("allreduce", 3_000_000): 4})
    ended = tune(slowdown, goals=goals, whole=Goal("ResNet", [], is_whole=True))
    assert ("TUNED: ResNet is" in ended.out, bool(sourced(ended.script))) == (whole_gains,) * 2
    assert "already best for ResNet" not in ended.out


def test_a_script_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "env.sh").write_text("module load mpi\n")
    with pytest.raises(BadInput, match="left as it is"):
        Folder(tmp_path)
