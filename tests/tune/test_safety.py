"""What `tune` may write for Open MPI, and its general settings, on a made-up cluster."""

import errno
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.results.reading import read_results
from allreduce_bench.tune.folder import TuningFolder
from allreduce_bench.tune.goals import Goal, sweep, sweeps_covering
from allreduce_bench.tune.libraries import OpenMpi, open_mpi
from allreduce_bench.tune.libraries.base import Site
from tests.support.running import in_process
from tests.tune.made_up import SIZES, MadeUpTrials, sourced, tuned

ALGORITHM = "OMPI_MCA_coll_tuned_allreduce_algorithm"
RING, RABENSEIFNER, RECURSIVE_DOUBLING = "4", "6", "3"
ALLOCATOR, EAGER = "MALLOC_MMAP_MAX_", "OMPI_MCA_btl_tcp_eager_limit"
RELEASED = Path(__file__).parents[1] / "released/b542ffd/tuned"


def by_algorithm(slowdowns):
    return lambda settings, size, is_proof: slowdowns.get(settings.get(ALGORITHM), 1)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setattr(open_mpi, "find_program", lambda name: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def tune(slowdown, present=(), folder="tuned", nonconforming=(), seconds=1000, **options):
        os.environ.update(present)
        launches = MadeUpTrials(slowdown, nonconforming=nonconforming, seconds=seconds)
        clock = SimpleNamespace(monotonic=lambda: -launches.seconds_left())
        monkeypatch.setattr("allreduce_bench.tune.tuning.time", clock)
        site = Site("Open MPI 4.1.8", 3, 3)
        return tuned(tmp_path / folder, lambda: OpenMpi(site), launches, **options)

    return tune


def test_an_unsafe_algorithm_is_not_written_but_its_gain_is_told(tune):
    ended = tune(by_algorithm({RING: 1 / 3}))
    assert sourced(ended.script) == {} and exit_code_of(ended.findings) == 0
    assert "no safe algorithm beats the defaults" in ended.out and "already best" not in ended.out
    assert "ring was 3." in ended.out and "add --builtin-ops-only" in ended.out


def test_the_best_safe_algorithm_is_written_though_an_unsafe_one_is_faster(tune):
    ended = tune(by_algorithm({RING: 1 / 9, RABENSEIFNER: 1 / 2}))
    assert sourced(ended.script)[ALGORITHM] == RABENSEIFNER and "--builtin-ops-only" in ended.out
    assert "wrong results" not in ended.script.read_text()


def test_an_unsafe_algorithm_that_gains_nothing_is_not_advertised(tune):
    assert "--builtin-ops-only" not in tune(by_algorithm({RING: 0.5, RABENSEIFNER: 0.5})).out


def test_the_flag_allows_it_in_variables_alone_and_a_second_run_needs_the_flag_too(tune):
    first = tune(by_algorithm({RING: 1 / 3}), builtin_ops_only=True)
    settings, script = sourced(first.script), first.script.read_text()
    assert settings[ALGORITHM] == RING and "Other programs get wrong results" in script
    assert [path.name for path in first.script.parent.iterdir()] == ["env.sh"]
    assert not any("/" in value for value in settings.values())

    with pytest.raises(BadInput, match="Pass --builtin-ops-only to build on it"):
        tune(by_algorithm({}), settings)
    assert first.script.read_text() == script
    assert ALGORITHM not in sourced(tune(by_algorithm({}), settings, "elsewhere").script)
    second = tune(by_algorithm({RING: 1 / 3}), settings, builtin_ops_only=True)
    assert sourced(second.script) == settings and "TUNED" not in second.out
    assert "Other programs get wrong results" in second.script.read_text()


def test_a_safe_algorithm_is_kept_by_a_second_run(tune):
    settings = sourced(tune(by_algorithm({RABENSEIFNER: 1 / 2})).script)
    assert sourced(tune(by_algorithm({RABENSEIFNER: 1 / 2}), settings).script) == settings


def test_an_algorithm_that_fails_a_legal_call_on_this_site_gives_way_to_the_next(tune):
    slowdown = by_algorithm({RABENSEIFNER: 1 / 3, RECURSIVE_DOUBLING: 1 / 2})
    ended = tune(slowdown, nonconforming={(ALGORITHM, RABENSEIFNER)})
    assert sourced(ended.script)[ALGORITHM] == RECURSIVE_DOUBLING
    assert "rabenseifner is dropped, as it fails on a legal call" in str(ended.findings[0])


def test_one_algorithm_for_all_sizes_must_not_cost_at_any(tune):
    def slowdown(settings, size, is_proof):
        return 1 if settings.get(ALGORITHM) != RABENSEIFNER else 0.3 if size >= 1 << 18 else 1.4

    ended = tune(slowdown)
    assert sourced(ended.script) == {} and "favoured rabenseifner from 256 KiB" in ended.out


def test_the_advice_names_the_largest_gain_and_not_the_last_finalist(tune):
    def slowdown(settings, size, is_proof):
        if settings.get(ALGORITHM) == RING:
            return 1 / 3 if size >= 1 << 18 else 3
        return {RABENSEIFNER: 0.6 if size <= 2048 else 1.35}.get(settings.get(ALGORITHM), 1)

    assert "favoured ring from 256 KiB" in tune(slowdown, builtin_ops_only=True).out


def allocator_and_eager_limit_gain(settings, size, is_proof):
    factor = 0.6 if ALLOCATOR in settings and size >= 1 << 22 else 1
    return factor * (0.7 if EAGER in settings and 1 << 16 <= size <= 1 << 20 else 1)


def test_each_general_setting_that_gains_is_proved_and_written_once(tune):
    first = tune(allocator_and_eager_limit_gain)
    settings = sourced(first.script)
    assert {ALLOCATOR, EAGER} < settings.keys() and len(settings) == 5
    gains = sorted(finding.value for finding in first.findings if finding.value)
    assert gains == pytest.approx([1 / 0.7, 1 / 0.6], rel=0.1)
    second = tune(allocator_and_eager_limit_gain, settings)
    assert sourced(second.script) == settings and "TUNED" not in second.out


def test_one_slow_launch_does_not_cost_a_setting_that_gains(tune):
    proofs = itertools.count()

    def slowdown(settings, size, is_proof):
        is_disturbed = is_proof and ALLOCATOR in settings and size == 1 << 18 and not next(proofs)
        return 2 if is_disturbed else 0.6 if ALLOCATOR in settings and size >= 1 << 22 else 1

    assert ALLOCATOR in sourced(tune(slowdown).script)


def test_a_loss_that_only_the_proof_shows_is_not_written(tune):
    def slowdown(settings, size, is_proof):
        if ALLOCATOR not in settings:
            return 1
        return 1.2 if is_proof and size == 1 << 18 else 0.6

    assert sourced(tune(slowdown).script) == {}


def test_a_general_setting_that_slows_another_collective_is_not_written(tune):
    def slowdown(settings, size, is_proof):
        return 1 if ALLOCATOR not in settings else 0.5 if settings["collective"] == "reduce" else 2

    ended = tune(slowdown, goals=[sweep("reduce", SIZES), sweep("allgather", SIZES)])
    assert ": not kept" in ended.out and sourced(ended.script) == {}


def for_a_model(**other_calls):
    calls = {("allreduce", 3_000_000): 40} | dict.fromkeys(other_calls.items(), 1)
    return {"goals": sweeps_covering(calls), "whole": Goal("ResNet", [], is_workload=True)}


def with_default_launches(factors, slowdown):
    """The first launches of the defaults take these times, at each of a model's two sizes."""
    left = [factor for factor in factors for _ in range(2)]
    return lambda settings, *rest: (
        left.pop(0) if left and ALGORITHM not in settings else slowdown(settings, *rest)
    )


def test_one_lucky_launch_of_the_defaults_does_not_hide_a_gain(tune):
    slowdown = with_default_launches([0.4], by_algorithm({RABENSEIFNER: 0.6}))
    assert sourced(tune(slowdown, **for_a_model()).script)[ALGORITHM] == RABENSEIFNER


@pytest.mark.parametrize(
    ("defaults", "verdict"), [([1, 1, 1], "already best"), ([0.4, 1, 2.5], "too noisy to say")]
)
def test_the_defaults_are_called_best_only_if_repeated_launches_agree(tune, defaults, verdict):
    slowdown = with_default_launches(defaults, lambda given, *_: 1.4 if ALGORITHM in given else 1)
    ended = tune(slowdown, **for_a_model())
    assert verdict in next(found for found in ended.findings if found.subject == "allreduce").detail
    assert ended.out.count("timed the present settings") == 6  # with the general settings


def test_single_launches_are_no_pass(tune):
    ended = tune(lambda given, *_: 1.4 if ALGORITHM in given else 1, seconds=36)
    assert "NOT TUNED: the budget left no time to launch the best candidates for allr" in ended.out


def noisy_general_settings():
    """Each general setting halves the time in the search, and is erratic in its proof."""
    in_proof = itertools.cycle([0.1, 0.1, 3, 3, 0.2, 0.2, 2, 2, 0.5, 0.5])

    def slowdown(settings, size, is_proof):
        if settings.keys() & {ALLOCATOR, EAGER}:
            return next(in_proof) if is_proof else 0.5
        return (
            1.4 if any(name not in os.environ for name in settings.keys() - {"collective"}) else 1
        )

    return slowdown


def test_a_candidate_with_no_proof_is_not_called_untried_and_the_doubt_is_kept(tune):
    runs = [tune(noisy_general_settings(), seconds=n, **for_a_model()) for n in range(20, 36)]
    for ended in runs:
        timed = set(
            re.findall(r"^allreduce, (.*): .* as fast", ended.out.split("settings\n", 2)[2], re.M)
        )
        untried = re.search(r"left (\d) of 4 candidates for the general", ended.out)
        assert len(timed) + (int(untried[1]) if untried else 0) == 4
        assert "too noisy to say" in ended.findings[-1].detail
    assert any("no time to prove 1 of" in ended.findings[-1].detail for ended in runs)


def test_the_time_for_a_workloads_proof_is_used_if_there_is_nothing_to_prove(tune):
    ended = tune(noisy_general_settings(), seconds=60, **for_a_model())
    assert not ended.findings[-1].fails and ended.out.count("fresh launches of each") == 2


@pytest.mark.parametrize("seconds", [5, 20, 40])
def test_the_advised_budget_is_enough_for_the_whole_run(tune, seconds):
    options = for_a_model(broadcast=30_000_000)
    short = tune(noisy_general_settings(), seconds=seconds, **options)
    (minutes,) = set(re.findall(r"Run again with --budget (\d+)m", short.out))
    again = tune(noisy_general_settings(), seconds=60 * int(minutes), **options)
    assert "NOT TUNED" not in again.out and exit_code_of(again.findings) == 0


def test_a_workloads_budget_goes_to_the_collectives_that_take_its_time(tune):
    options = for_a_model(barrier=0, broadcast=3_000_000)
    ended = tune(by_algorithm({RABENSEIFNER: 0.5}), seconds=60, **options)
    assert "barrier was not searched" in ended.out and "barrier, " not in ended.out
    assert ended.out.startswith("allreduce: ")
    assert ended.out.split("\nbroadcast: ")[0].count("allreduce, rabenseifner") == 3


def test_a_value_of_the_users_own_is_not_replaced(tune):
    ended = tune(allocator_and_eager_limit_gain, {EAGER: "4194304"})
    assert sourced(ended.script)[EAGER] == "4194304"


@pytest.mark.parametrize("is_sourced", [True, False])
def test_a_released_folder_opens_and_its_rules_file_is_retired(tune, tmp_path, is_sourced):
    folder = shutil.copytree(RELEASED, tmp_path / "tuned")
    old = sourced(folder / "env.sh")
    assert old["OMPI_MCA_coll_tuned_dynamic_rules_filename"].endswith(".rules")
    assert read_results([folder / "proof.csv"]).warnings == []
    ended = tune(allocator_and_eager_limit_gain, old if is_sourced else {})
    assert sourced(ended.script, before=old).keys() & old.keys() == set()
    assert (folder / "env.sh.old").read_bytes() == (RELEASED / "env.sh").read_bytes()
    assert {path.name for path in RELEASED.iterdir()} < {path.name for path in folder.iterdir()}


def test_a_second_tune_is_kept_out_of_a_folder_until_the_first_has_ended(tmp_path):
    (tmp_path / "findings.json").write_text('{"schema": "findings/1", "of": "the first"}')
    with TuningFolder(tmp_path).locked():
        assert "another tune is writing" in in_process("tune", "--out", tmp_path).error()
    assert "the first" in (tmp_path / "findings.json").read_text()
    killed = (
        "import os, pathlib, sys; from allreduce_bench.results.files import Lock\n"
        "lock = Lock(pathlib.Path(sys.argv[1])); lock.acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "env.sh"], check=True)
    with TuningFolder(tmp_path).locked():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["findings.json"]


def test_on_a_disk_without_locks_the_later_tune_erases_no_result(tune, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", no_locks)
    later = TuningFolder(tmp_path / "tuned")
    with later.locked():
        later.read_script()
        first = tune(by_algorithm({RABENSEIFNER: 1 / 2}))
        with pytest.raises(BadInput, match="would be lost"):
            later.write_script({EAGER: "1048576"}, [], [])
    assert sourced(first.script)[ALGORITHM] == RABENSEIFNER
