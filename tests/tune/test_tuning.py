"""The search and the proof on a made-up cluster, for Intel MPI, which chooses by size."""

import itertools
import re

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.tune.folder import TuningFolder
from allreduce_bench.tune.goals import WHOLE_WORKLOAD, Goal, sweep, sweeps_covering
from allreduce_bench.tune.libraries import intel_mpi
from allreduce_bench.tune.libraries.base import Site
from allreduce_bench.tune.libraries.intel_mpi import IntelMpi
from allreduce_bench.tune.trials import TrialResult
from tests.tune.made_up import SIZES, MadeUpTrials, sourced, tuned

RING, RABENSEIFNER = 4, 2


def ring_wins_when_large(algorithm, size, is_proof):
    if algorithm == RING:
        return 1 / 3 if size >= 1 << 18 else 3
    return 1.5 if algorithm else 1


def algorithm_at(settings, size):
    for rule in settings.get("I_MPI_ADJUST_ALLREDUCE", "0").split(";"):
        preset, *limits = map(int, re.findall(r"\d+", rule))
        if not limits or limits[0] <= size <= limits[1]:
            return preset
    raise AssertionError(f"no rule holds for {size}")


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """`slowdown` goes by the preset. There are no general settings to try."""
    monkeypatch.setattr(intel_mpi, "find_program", lambda name: None)
    monkeypatch.setattr(IntelMpi, "general_candidates", lambda *_: [])

    def tune(slowdown, seed=0, present=None, goals=None, whole=None, **cluster):
        def by_preset(settings, size, is_proof):
            return slowdown(algorithm_at(settings, size or 1 << 20), size, is_proof)

        for name, value in (present or {}).items():
            monkeypatch.setenv(name, value)
        path = tmp_path / "it's $(tuned)"
        if not present:
            (path / "env.sh").unlink(missing_ok=True)
        launches = MadeUpTrials(by_preset, seed, **cluster)
        return tuned(
            path, lambda: IntelMpi(Site("Intel MPI 2021.17", 3, 3)), launches, goals, whole
        )

    return tune


def test_the_rules_change_the_sizes_that_gain_and_a_second_run_claims_nothing(tune):
    first = tune(ring_wins_when_large)
    settings = sourced(first.script)
    chosen = {size: algorithm_at(settings, size) for size in (0, (1 << 18) - 1, 1 << 18, 1 << 40)}
    assert [*chosen.values()] == [0, 0, RING, RING]
    assert first.findings[-1].value == pytest.approx(3, rel=0.1)
    with pytest.raises(BadInput, match="would be lost"):
        TuningFolder(first.script.parent).read_script()

    second = tune(ring_wins_when_large, seed=1, present=settings)
    assert "the present settings are already best" in second.out and "TUNED" not in second.out
    assert sourced(second.script) == settings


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
    assert ": not kept" in ended.out and "TUNED" not in ended.out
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
            return TrialResult({256: 1e-3}, 1, code, "at 1 MiB") if size == 1 << 20 else 0.01
        return ring_wins_when_large(algorithm, size, is_proof)

    ended = tune(slowdown)
    assert f"preset {RABENSEIFNER} is dropped, as it {how}" in ended.out
    assert {algorithm_at(sourced(ended.script), size) for size in SIZES} == {0, RING}


def test_a_choice_that_fails_in_its_proof_writes_nothing(tune):
    def slowdown(algorithm, size, is_proof):
        if algorithm and is_proof:
            return TrialResult({}, 1, 1, "a wrong sum")
        return ring_wins_when_large(algorithm, size, is_proof)

    ended = tune(slowdown)
    assert (exit_code_of(ended.findings), ended.script.exists()) == (1, False)
    assert not any(ended.script.parent.iterdir())


@pytest.mark.parametrize("seconds", range(1, 10))
def test_a_budget_that_ends_the_search_is_no_pass(tune, seconds):
    ended = tune(lambda algorithm, *_: 2 if algorithm else 1, seconds=seconds)
    assert exit_code_of(ended.findings) == 1 and "Run again with --budget 1m" in ended.out
    assert ended.seconds_left() >= 0
    assert "already best" in tune(lambda algorithm, *_: 2 if algorithm else 1, seconds=60).out


@pytest.mark.parametrize("whole_gains", [True, False])
def test_a_workload_must_gain_as_a_whole(tune, whole_gains):
    def slowdown(algorithm, size, is_proof):
        if size == WHOLE_WORKLOAD:
            return 0.5 if algorithm and whole_gains else 1
        return ring_wins_when_large(algorithm, size, is_proof)

    goals = sweeps_covering({("allreduce", 3000): 50, ("allreduce", 3_000_000): 4})
    ended = tune(slowdown, goals=goals, whole=Goal("ResNet", [], is_workload=True))
    assert ("TUNED: ResNet is" in ended.out, bool(sourced(ended.script))) == (whole_gains,) * 2
    assert "already best for ResNet" not in ended.out


def test_a_script_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "env.sh").write_text("module load mpi\n")
    with pytest.raises(BadInput, match="left as it is"):
        TuningFolder(tmp_path).read_script()
