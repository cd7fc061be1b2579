"""Different experiments are never pooled as repeats, and one is not split by its ranks."""

import re

import pytest

from allreduce_bench.analysis.summary import summary_lines
from allreduce_bench.results.metadata import append_metadata
from tests.support.results import collective_row, save, training_row
from tests.support.running import bench, in_process, run


def report(*paths):
    page = paths[0].with_suffix(".html")
    in_process("report", *paths, "-o", page).ok()
    rows = re.findall(r"<tr><td[^>]*>(.*)</td></tr>", page.read_text())
    return [re.split("</td><td[^>]*>", row) for row in rows]


@pytest.mark.slow
def test_two_open_mpi_algorithms_in_one_file(tmp_path):
    command = f"python -m allreduce_bench --backend mpi --sizes 1K --steps 3 --csv {tmp_path}/r.csv"
    # The second, as mpirun's own flag, and with a variable that no fixed list would have.
    run(f"{command} --repeats 2", {"OMPI_MCA_coll_tuned_allreduce_algorithm": "1"}).ok()
    run(f"{command} '--mpi-args=--mca coll_tuned_allreduce_algorithm 4'").ok()
    run(command, {"OMPI_MCA_coll_tuned_allreduce_algorithm": "1", "NCCL_NEW_KNOB": "1"}).ok()
    cases = {row[0]: row[2] for row in report(tmp_path / "r.csv") if row[1] == "1 KiB"}
    name = "mpi OMPI_MCA_coll_tuned_allreduce_algorithm={} NCCL_NEW_KNOB={}"
    assert cases == {
        name.format(1, "unset"): "2",
        name.format(4, "unset"): "1",
        name.format(1, 1): "1",
    }


@pytest.mark.slow
def test_launches_across_hosts_have_equal_parameters(cluster):
    flags = f"--backend mpi --sizes 4 --steps 2 --repeats 2 {cluster.flags(1, 1)}"
    first, second = bench(flags, cluster.on()).ok().column("parameters")
    assert first == second and "|" not in first


def test_older_rows_are_parted_by_their_loop_and_their_metadata(tmp_path):
    loops = {"r1": "native", "r2": "python", "r3": "native", "r4": "native"}
    path = save(
        tmp_path / "r.csv", [collective_row(run_id=r, loop=loop) for r, loop in loops.items()]
    )
    for run_id in loops:
        library = "MPICH 5" if run_id == "r3" else "Open MPI 4"
        append_metadata(path, run_id, {"versions": {"mpi": library}})
    assert [(row[0], row[2]) for row in report(path) if row[1] == "1 KiB"] == [
        ("mpi loop=native mpi=Open MPI 4", "2"),
        ("mpi loop=python mpi=Open MPI 4", "1"),
        ("mpi loop=native mpi=MPICH 5", "1"),
    ]


def test_medians_do_not_hide_a_launch_that_was_wrong():
    rows = [collective_row(), collective_row(time_us=None, status="wrong", run_id="r2")]
    assert "gave a wrong result" in "\n".join(summary_lines(rows))


def efficiencies(lines):
    return [line.split()[-1] for line in lines[2:] if not line.startswith("#")]


def test_scaling_across_hosts_though_overlap_changes_the_fusion():
    rows = [training_row(1, 100, fusion="none"), training_row(2, 90, hosts=2, fusion="buckets:4")]
    assert efficiencies(summary_lines(rows)) == ["100%", "90%"]


def test_overlap_on_and_off_scale_apart():
    rows = [
        training_row(workers, rate, parameters=f"overlap={way}", run_id=f"{way}{workers}")
        for way, rates in (("on", (100, 90)), ("off", (100, 60)))
        for workers, rate in enumerate(rates, 1)
    ]
    assert efficiencies(summary_lines(rows)) == ["100%", "90%", "100%", "60%"]


def test_one_count_of_ranks_placed_two_ways_is_two_cases_with_one_baseline():
    rows = [training_row(1, 100), training_row(2, 90), training_row(2, 60, hosts=2, run_id="r2")]
    assert efficiencies(summary_lines(rows)) == ["100%", "90%", "60%"]


def test_fewer_threads_a_rank_are_named_as_a_loss():
    rows = [
        training_row(1, 100, parameters="threads=2"),
        training_row(2, 55, parameters="threads=1"),
    ]
    lines = summary_lines(rows)
    assert efficiencies(lines) == ["100%", "55%"]
    assert any("2 workers had 1 thread, and the single worker had 2" in line for line in lines)
