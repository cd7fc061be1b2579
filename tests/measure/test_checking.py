import pytest

from allreduce_bench.commands.benchmark import Measure
from tests.support.threads import job_on_threads

FAULTS = "tests.support.backends"


@pytest.mark.parametrize("place", ["", "--in-place"])
def test_each_kind_of_wrong_answer_is_caught(place):
    names = ["Honest", "OneWrongElement", "Cached", "RunsOnce", "Shifted"]
    backends = ",".join(f"{FAULTS}:{name}" for name in names)
    finished = job_on_threads(Measure, f"--backend {backends} --sizes 1M --steps 2 {place}")
    assert finished.code == 1, finished
    assert finished.column("status") == ["ok"] + ["wrong"] * 4
    assert "rank 1" in finished.rows[1]["note"]
    assert "element 262143" in finished.rows[1]["note"]
    assert finished.column("time_us")[1:] == [""] * 4


@pytest.mark.parametrize("timing", ["isolated", "pipelined"])
def test_in_place_data_stays_right_through_many_steps(timing):
    flags = "--dtype float16,float32 --op sum,prod,avg --sizes 1K --steps 20 --in-place"
    flags += f" --timing {timing} --backend {FAULTS}:RefusesOverflow"
    finished = job_on_threads(Measure, flags, 3).ok()
    assert finished.column("status") == ["ok"] * 6


@pytest.mark.parametrize("timing", ["isolated", "pipelined"])
@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("FirstRunAfterWrite", "ended before rank 1 had begun"),
        ("FirstRunAfterWriteOnADevice", "ended before rank 1 had begun"),
        ("WaitsInRead", "ended before rank 1 had begun"),
        ("WrongEveryTenthCall", "element 77 is"),
    ],
)
def test_the_timed_steps_themselves_are_checked(name, note, timing):
    flags = f"--sizes 64K --steps 12 --warmup-steps 4 --timing {timing}"
    finished = job_on_threads(Measure, f"--backend {FAULTS}:Honest,{FAULTS}:{name} {flags}")
    assert (finished.code, finished.column("status")) == (1, ["ok", "wrong"])
    assert note in finished.rows[1]["note"]


@pytest.mark.parametrize("name", ["FirstRunAfterWriteOnADevice", "WaitsInRead"])
def test_calls_back_to_back_in_place_are_checked_too(name):
    flags = "--sizes 1K --steps 2 --timing pipelined --in-place"
    finished = job_on_threads(Measure, f"--backend {FAULTS}:Honest,{FAULTS}:{name} {flags}")
    assert finished.column("status") == ["ok", "wrong"]
    assert finished.rows[0]["note"] == "timed on zeros"


def test_a_backend_that_keeps_its_result_elsewhere_cannot_drop_one_step():
    flags = f"--backend {FAULTS}:OnADevice,{FAULTS}:DropsAStepOnADevice --sizes 4,64K --steps 9"
    assert job_on_threads(Measure, flags).column("status") == ["ok", "ok", "wrong", "wrong"]


@pytest.mark.parametrize("op", ["sum", "max", "prod"])
def test_nor_all_but_the_first_of_its_calls_in_place(op):
    flags = f"--backend {FAULTS}:OnADevice,{FAULTS}:DropsManyCallsOnADevice --sizes 4K --op {op}"
    flags += " --steps 5 --warmup-steps 0 --timing pipelined --in-place"
    assert job_on_threads(Measure, flags).column("status") == ["ok", "wrong"]


def test_a_part_that_one_step_left_unwritten_is_caught():
    flags = f"--backend {FAULTS}:SkipsAChunkNowAndThen --sizes 256,1M --steps 9"
    assert job_on_threads(Measure, flags).column("status") == ["wrong"] * 2


def test_a_fault_that_one_element_shows_only_in_a_later_round():
    flags = f"--backend {FAULTS}:Honest,{FAULTS}:DropsRank3 --sizes 4 --op max,min --steps 1"
    assert job_on_threads(Measure, flags, 5).column("status") == ["ok", "ok", "wrong", "wrong"]
