import pytest

from allreduce_bench.cases.split import requested_split
from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.errors import BadInput
from tests.support.running import STAND_IN_GPU, WITHOUT_MPI, bench, in_process, torchrun
from tests.support.threads import job_on_threads, on_threads

QUICK = "--sizes 1K,2K --steps 3 --warmup-steps 1"
EVEN_AND_ODD, PAIRS = [[0, 2], [1, 3]], [[0, 1], [2, 3]]


def measure(flags, backend="Honest", ranks="aabb"):
    return job_on_threads(Measure, f"{flags} --backend tests.support.backends:{backend}", ranks)


@pytest.mark.parametrize(
    ("flag", "variables", "groups"),
    [
        ("hosts", {}, PAIRS),
        (" Rails", {"NCCL_TESTS_SPLIT_MASK": "2"}, EVEN_AND_ODD),
        ("MOD 2", {}, EVEN_AND_ODD),
        ("div2", {}, PAIRS),
        ("&0b10", {}, PAIRS),
        (None, {"NCCL_TESTS_SPLIT": "OR 0x1"}, PAIRS),
        (None, {"NCCL_TESTS_SPLIT": "/ 02"}, PAIRS),
        (None, {"NCCL_TESTS_SPLIT": "DIV 2", "NCCL_TESTS_SPLIT_MASK": "11"}, EVEN_AND_ODD),
        (None, {"NCCL_TESTS_SPLIT_MASK": "0x0"}, [[0, 1, 2, 3]]),
    ],
)
def test_the_groups(flag, variables, groups):
    assert requested_split(flag, variables).groups("aabb") == groups


@pytest.mark.parametrize("text", ["", "MOD", "MOD 0", "DIV -1", "XOR 1", "8", "MOD ²"])
def test_a_bad_split(text):
    with pytest.raises(BadInput, match=r"bad --split.*hosts, rails"):
        requested_split(text, {})


def test_a_group_of_one_is_refused():
    assert "rank 1 of 3 in a group of one" in measure("--split rails", ranks="aab").error()
    assert "rank 1 of 3 in a group of one" in in_process("-np", 3, "--split", "MOD 2").error()


def test_a_row_for_each_group_with_the_same_steps_and_sizes():
    finished = measure("--split hosts --sizes 1K", ranks="aabbb").ok()
    found = [(row["group"], row["groups"], row["np"], row["hosts"]) for row in finished.rows]
    assert found == [("0", "2", "2", "1"), ("1", "2", "3", "1")]
    assert len(set(finished.column("steps"))) == 1
    assert "# group 1: ranks 2-4 on b" in finished.out
    assert "split=hosts" in finished.rows[0]["parameters"]


def test_a_mask_of_zero_is_an_ordinary_run(monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_SPLIT_MASK", "0x0")
    assert {(row["np"], row["group"]) for row in measure(QUICK).ok().rows} == {("4", "")}


def test_a_wrong_group_fails_the_run_and_is_named_by_the_jobs_ranks(tmp_path):
    finished = measure(f"{QUICK} --split hosts --samples {tmp_path}/s.csv", "WrongBesideRank3")
    assert (finished.code, finished.column("status")) == (1, ["ok", "wrong"] * 2)
    assert finished.rows[1]["note"].startswith("on rank 3 (b)")


def test_no_group_is_timed_while_another_stands_idle():
    finished = measure(f"{QUICK} --split hosts", "NoRoomBesideRank3")
    assert finished.column("status") == ["ok", "ok", "skipped", "skipped"]
    assert "it will not" in measure(f"{QUICK} --split hosts", "RefusesBesideRank3").error()


def test_a_gate_holds_each_group():
    finished = measure(f"{QUICK} --split rails --min-busbw 1000")
    gated = [found["subject"][-7:] for found in finished.findings if found["check"] == "busbw"]
    assert (finished.code, gated) == (1, ["group 0", "group 1"])


def test_groups_are_never_pooled(tmp_path):
    measure(f"{QUICK} --split rails --csv {tmp_path}/r.csv").ok()
    in_process("report", tmp_path / "r.csv", "-o", tmp_path / "r.html").ok()
    assert "(group=1) takes" in (tmp_path / "r.html").read_text()


def test_two_groups_of_a_host_take_different_gpus():
    assert on_threads("aabb", lambda job: job.split_into_groups(job.rank % 2).gpu_index) == [
        0,
        1,
        0,
        1,
    ]


@pytest.mark.slow
@pytest.mark.alone
def test_rails_share_the_link_and_hosts_do_not_use_it(cluster):
    def rates(split):
        flags = f"--backend cpu --sizes 8M --steps 7 --split {split}"
        return [
            float(rate) for rate in bench(flags, cluster.mpirun(2, 2)).ok().column("busbw_gb_s")
        ]

    assert rates("rails") == pytest.approx([0.125 / 2] * 2, rel=0.3)
    assert [rate > 2 * 0.125 for rate in rates("hosts")] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "backends", "env"),
    [("", "mpi,nccl,torch-gloo", STAND_IN_GPU), (torchrun(5), "torch-gloo", WITHOUT_MPI)],
)
def test_uneven_groups_on_real_backends(launcher, backends, env):
    flags = f"-np 5 --backend {backends} --collective alltoall,barrier --sizes 1K --steps 3"
    rows = bench(flags, launcher, env | {"NCCL_TESTS_SPLIT": "MOD 2"}).ok().rows
    found = [(row["np"], row["size_bytes"], row["status"]) for row in rows]
    each = [("3", "960", "ok"), ("2", "960", "ok"), ("3", "0", "ok"), ("2", "0", "ok")]
    assert found == each * len(backends.split(","))


def test_compare_says_that_the_split_differs(tmp_path):
    for name in ("MOD", "DIV"):
        measure(f"{QUICK} --split {name}2 --csv {tmp_path}/{name}.csv", ranks=4).ok()
    assert (
        "split: MOD 2 -> DIV 2" in in_process("compare", *sorted(tmp_path.glob("*.csv"))[::-1]).out
    )
