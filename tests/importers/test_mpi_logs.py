"""OSU and the Intel MPI Benchmarks."""

import pytest

from allreduce_bench.results.reading import read_results
from tests.support.logs import facts, launches, log, without

FIGURES = "backend device np collective dtype size_bytes time_us busbw_gb_s status"
VALIDATED = """\
$ srun --ntasks=2 osu_allreduce -c -z
# OSU MPI Allreduce Latency Test v7.5
# Datatype: MPI_INT.
# Size   Avg Latency(us)   Validation   P50 Tail Lat(us)   P99 Tail Lat(us)
1024     40.00             Pass         39.00              50.00
2048     55.00             Fail         54.00              60.00
"""
BARRIER = (
    "$ mpirun -n 4 osu_barrier\n# OSU MPI Barrier Latency Test v7.5\n# Avg Latency(us)\n 1.25\n"
)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("osu7_int", ["mpi cpu 2 allreduce int32 1024 40 0.0256"]),
        ("osu_long_np", ["mpi cpu 24 alltoall int8 98304 460 0.2048"]),
        ("osu_reduce_scatter_block", ["mpi cpu 4 reduce_scatter float32 1024 6 0.128"]),
        (
            "osu_nccl",
            [f"nccl gpu 4 allreduce float32 {f}" for f in ("1024 12 0.128", "2048 13 0.236308")],
        ),
        (
            "osu_suite",
            [f"mpi cpu 8 allreduce int32 {f}" for f in ("1024 40 0.0448", "2048 55 0.0651636")],
        ),
        (
            "imb",
            [
                "mpi cpu 2 allreduce float32 1024 3 0.341333",
                "mpi cpu 4 allreduce float32 1024 6 0.256",
            ],
        ),
    ],
)
def test_the_samples(imported, name, rows):
    finished = imported(log(name)).ok()
    assert facts(finished, FIGURES) == [f"{row} unchecked" for row in rows]
    assert launches(finished) == (2 if name == "imb" else 1)
    assert ("osu_latency" in finished.err) == (name == "osu_suite")


def test_an_alltoallv_has_the_size_of_all_that_a_rank_sends(imported):
    title = "All-to-Allv Personalized Exchange Latency"
    osu = log("osu7_int", ("Allreduce Latency", title), ("osu_allreduce", "osu_alltoallv"))
    wanted = ["alltoallv 2 2048 0.0256", "alltoallv 2 2048 0.341333", "alltoallv 4 4096 0.512"]
    imported(osu).ok()
    finished = imported(log("imb", ("Allreduce", "Alltoallv"))).ok()
    assert facts(finished, "collective np size_bytes busbw_gb_s") == wanted


def test_each_osu_test_has_its_own_ranks_and_library(imported):
    finished = imported(log("osu7_int") + log("osu_nccl", ("NCCL-CUDA", "RCCL-ROCM"))).ok()
    assert facts(finished, "backend np") == ["mpi 2", "rccl 4", "rccl 4"]


@pytest.mark.parametrize("before", [log("osu7_int"), "$ mpirun -np 2 osu_bcast\n"])
def test_osu_takes_no_other_tests_ranks(imported, before):
    assert "-np" in imported(before + without(log("osu_nccl"), "mpirun")).error()


@pytest.mark.parametrize(
    "launcher",
    [
        "mpirun_rsh -np 6",
        "srun -n6",
        "srun -N 2 --ntasks-per-node=3",
        "mpiexec -n 6 \\\n",
        "mpirun -np 6 /usr/bin/nice -n 19",
        "mpirun -np 2 hostname && srun -n 6",
    ],
)
def test_launchers(imported, launcher):
    assert imported(log("osu7_int", ("mpirun -np 2", launcher))).ok().column("np") == ["6"]


@pytest.mark.parametrize(
    "launcher", ["mpirun nice -n 19", "mpirun -np 6 ./bind.sh -n 3", "mpirun -np 2 date && srun"]
)
def test_another_programs_count_is_not_the_ranks(imported, launcher):
    assert "with -np" in imported(log("osu7_int", ("mpirun -np 2", launcher))).error()


def test_osus_header_above_its_datatype(imported):
    text = without(VALIDATED, "Datatype").replace("\n1024", "\n# Datatype: MPI_INT.\n1024")
    assert facts(imported(text).ok(), "dtype status") == ["int32 ok", "int32 wrong"]


def test_osus_validation(imported):
    assert facts(imported(VALIDATED).ok(), "status time_us") == ["ok 40", "wrong -"]


def test_osu_prints_a_table_for_each_datatype(imported):
    more = without(log("osu7_int", ("INT", "FLOAT")), "mpirun", "OSU")
    finished = imported(log("osu7_int", ("-m", "-T all -m")) + more).ok()
    assert (finished.column("dtype"), launches(finished)) == (["int32", "float32"], 1)


def test_osus_barrier(imported, tmp_path):
    assert facts(imported(BARRIER).ok(), FIGURES) == ["mpi cpu 4 barrier - 0 1.25 - unchecked"]
    assert read_results([tmp_path / "r.csv"]).rows[0].time_us == 1.25


@pytest.mark.parametrize("test", ["Non-blocking Allreduce Latency", "Bandwidth", "Gatherv Latency"])
def test_an_osu_test_that_we_lack_loses_only_itself(imported, test):
    other = log("osu7_int", ("Allreduce Latency", test))
    assert f"{test} Test" in imported(other).error()
    finished = imported(other + log("osu_nccl")).ok()
    assert (finished.column("backend"), "left out" in finished.err) == (["nccl"] * 2, True)


@pytest.mark.parametrize("ending", ["5", "5\n", "55.0", ""])
def test_a_cut_osu_row_gives_no_time(imported, ending):
    finished = imported(log("osu_suite", ("55.00\n", ending))).ok()
    assert finished.column("time_us") == ["40"]
    assert "cannot read the row '2048" in finished.err
    assert "ends before its last size" in finished.err


@pytest.mark.parametrize("lost", [("OSU",), ("OSU", "Size", "Datatype")])
def test_rows_that_lost_their_title_join_no_other_test(imported, lost):
    finished = imported(log("osu7_int") + without(log("osu_long_np"), "mpiexec", *lost))
    assert finished.column("time_us") == ["40"]
    assert "warning" in finished.err


def imb(test, *changes):
    return log("imb", ("Benchmarking Allreduce", f"Benchmarking {test}"), *changes)


@pytest.mark.parametrize(
    ("test", "version", "row"),
    [
        ("Bcast", "2021.7", "broadcast 1024 uint8 isolated"),
        ("Sendrecv", "2021.7", "sendrecv 1024 uint8 pipelined"),
        ("Allgather", "2021.7", "allgather 4096 uint8 isolated"),
        ("Scatter", "2021.7", "scatter 4096 uint8 isolated"),
        ("Reduce_scatter", "2021.7", "reduce_scatter 4096 float32 isolated"),
        ("Reduce_scatter", "2019 Update 1", "reduce_scatter 4096 float32 isolated"),
        ("Reduce_scatter", "2019", "reduce_scatter 1024 float32 isolated"),
        ("Reduce_scatter", "2018 Update 1", "reduce_scatter 1024 float32 isolated"),
    ],
)
def test_what_imbs_bytes_are(imported, test, version, row):
    finished = imported(imb(test, ("2021.7", version))).ok()
    assert facts(finished, "collective size_bytes dtype timing")[1] == row


def test_imbs_reduce_scatter_needs_the_banner(imported):
    assert "version" in imported(without(imb("Reduce_scatter"), "Intel")).error()


def test_imbs_options(imported):
    call = (
        "# Calling sequence was:\n# IMB-MPI1 -sync off\n# -off_cache -1\n# Minimum message length"
    )
    finished = imported(log("imb", ("# MPI_Op ", call))).ok()
    assert facts(finished, "timing parameters") == ["pipelined off_cache=-1"] * 2


@pytest.mark.parametrize(("test", "parameters"), [("Bcast", "root_shift=on"), ("Allreduce", "")])
def test_imbs_moving_root_matters_where_there_is_one(imported, test, parameters):
    call = "# Calling sequence was:\n# IMB-MPI1 -root_shift on\n# Minimum message length"
    assert imported(imb(test, ("# MPI_Op ", call))).ok().column("parameters") == [parameters] * 2


def test_imbs_groups(imported):
    groups = ("#processes = 2", "( 2 groups of 2 processes each running simultaneous )")
    finished = imported(imb("Multi-Allreduce", groups)).ok()
    assert facts(finished, "np groups") == ["2 2", "4 -"]


def test_imbs_defects(imported):
    changes = [("t_avg[usec]", "t_avg[usec] defects"), ("3.00", "3.00 0.00"), ("6.00", "6.00 0.25")]
    assert imported(log("imb", *changes)).ok().column("status") == ["unchecked", "wrong"]


def test_what_imb_did_not_measure_is_named(imported):
    gave_up = log("imb", ("6.00\n", "6.00\n 2048 time-out.; Time limit is over\n"))
    finished = imported(without(gave_up, "Finalize") + imb("PingPong")).ok()
    assert finished.column("time_us") == ["3", "6"]
    assert all(words in finished.err for words in ("2048 time-out", "cut short", "PingPong"))


def test_a_real_imb_log(imported, real_logs):
    finished = imported(real_logs / "imb_2021_eight_benchmarks.log").ok()
    assert facts(finished, "backend np status") == ["mpi 2 unchecked"] * 21
    assert facts(finished, "collective size_bytes time_us busbw_gb_s timing")[2::3] == [
        "allreduce 4096 2.65 1.54566 isolated",
        "allgather 8192 1.51 2.71258 isolated",
        "broadcast 4096 1.29 3.17519 isolated",
        "reduce_scatter 8192 1.6 2.56 isolated",
        "alltoall 8192 1.25 3.2768 isolated",
        "reduce 4096 1.04 3.93846 isolated",
        "sendrecv 4096 0.6 6.82667 pipelined",
    ]
    assert "Barrier was left out" in finished.err
