import re
import signal

import pytest

from allreduce_bench.analysis.fastest import best_settings_table
from allreduce_bench.errors import BadInput
from allreduce_bench.job.varying import parse_vary, vary_warnings
from tests.support.results import collective_row, training_row
from tests.support.running import bench, finish, read_rows, run, started, train, wait_until


def test_every_combination_with_quoted_commas_and_empty_values():
    assert parse_vary(['A="x,y", z', "B=,1"]) == [
        {"A": a, "B": b} for a in ("x,y", "z") for b in ("", "1")
    ]


@pytest.mark.parametrize(
    "flags",
    [["A"], ["A=1"], ["A=1,1"], ["1A=1,2"], ["A=1,2", "A=3,4"], [f"A{n}=1,2" for n in range(99)]],
)
def test_refusals(flags):
    with pytest.raises(BadInput, match="--vary"):
        parse_vary(flags)


def test_a_variable_that_open_mpi_would_ignore_is_warned_of():
    name = "OMPI_MCA_coll_tuned_allreduce_algorithm"
    assert "use_dynamic_rules=1" in next(vary_warnings([name], ""))
    assert not [*vary_warnings([name], "--mca coll_tuned_use_dynamic_rules 1")]


@pytest.mark.slow
def test_a_flag_that_would_override_the_variable_is_refused():
    flags = "--backend horovod --fusion-size=1M --vary HOROVOD_FUSION_THRESHOLD=1,2"
    assert "--fusion-size fixes" in train(flags).error()


@pytest.mark.slow
def test_it_wins_over_the_sites_list_of_variables():
    site = {"OMPI_MCA_mca_base_env_list": "UCX_TLS=sm"}
    flags = "--backend mpi --sizes 4 --steps 2 --vary UCX_TLS=tcp,"
    found = bench(flags, env=site).ok().column("parameters")
    assert [re.findall(r"UCX_TLS=\w+", one) for one in found] == [["UCX_TLS=tcp"], []]


def verdicts(make_row, figures):
    rows = [
        row
        for name, launches in figures.items()
        for number, figure in enumerate(launches)
        for row in make_row(figure, f"{name}{number}")
    ]
    table = best_settings_table(rows, {row.run_id: row.run_id[0] for row in rows}, [*figures])
    return [line[-1] for line in table.rows], "\n".join(table.lines())


def crossing(figure, run_id):
    return [
        collective_row(1024, figure, run_id=run_id),
        collective_row(2048, 100 / figure, run_id=run_id),
    ]


def test_the_best_is_named_size_by_size():
    found, _ = verdicts(crossing, {"a": [5, 5.1, 4.9, 5, 5], "b": [10, 10.2, 9.8, 10, 10]})
    assert found == [f"{name}, 2.00 times as fast as the next" for name in "ab"]


@pytest.mark.parametrize("launches", [([5], [10]), ([5, 9, 3, 12, 6], [6, 11, 4, 9, 7])])
def test_a_lead_within_the_noise_is_not_called_best(launches):
    found, _ = verdicts(crossing, dict(zip("ab", launches, strict=True)))
    assert [verdict[:9] for verdict in found] == ["not clear"] * 2


def test_more_samples_a_second_are_better():
    figures = {"a": [50, 51, 49, 50], "b": [100, 101, 99, 100]}
    (found,), _ = verdicts(lambda rate, id: [training_row(2, rate, run_id=id)], figures)
    assert found.startswith("b, 2.00")


def test_a_setting_that_is_wrong_anywhere_wins_nowhere():
    def rows(figure, run_id):
        status = "wrong" if run_id == "a0" else "ok"
        return [*crossing(figure, run_id)[:1], collective_row(8, run_id=run_id, status=status)]

    found, text = verdicts(rows, {"a": [1, 1, 1], "b": [9, 9, 9]})
    assert set(found) == {"only b was measured"} and "a gave a wrong result" in text


@pytest.mark.slow
@pytest.mark.alone
def test_values_reach_other_hosts_and_the_rows_and_a_campaign_resumes(cluster, tmp_path):
    path, backend = tmp_path / "r.csv", "tests.support.backends:SleepsAsTold"
    flags = f"--backend {backend} --sizes 4 --steps 3 --vary NAP=,0.02 --repeats 2 --csv {path}"
    command = f"{cluster.on()} python -m allreduce_bench {flags} {cluster.flags(1, 1)}"
    with started(command, {"NAP": "0.5"}) as process:
        wait_until(lambda: len(read_rows(path)) >= 2)
        process.send_signal(signal.SIGINT)
        assert finish(process).code == 130
    finished = run(command, {"NAP": "0.5"}).ok()
    assert re.search(r"Resuming: [1-3] of 4", finished.err)
    for row in read_rows(path):
        assert ("NAP=0.02" in row["parameters"]) == (float(row["time_us"]) > 2e4)
        assert float(row["time_us"]) < 5e5
    assert "Which setting is best where" in finished.out and "[2] is NAP=0.02" in finished.out
