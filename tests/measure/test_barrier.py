from allreduce_bench.commands.benchmark import Measure
from tests.support.running import in_process
from tests.support.threads import job_on_threads

BARRIER = "--collective barrier --steps 3 --backend tests.support.backends"


def test_it_is_one_row_with_a_time_and_no_rates(tmp_path):
    saved = tmp_path / "r.csv"
    flags = f"{BARRIER}:Barrier --dtype int8,int32 --csv {saved}"
    (row,) = job_on_threads(Measure, flags, 3).ok().rows
    assert (row["size_bytes"], row["dtype"], row["busbw_gb_s"]) == ("0", "", "")
    assert float(row["time_us"]) > 0
    in_process("plot", saved, "-o", tmp_path / "r.png").ok()
    in_process("report", saved, "-o", tmp_path / "r.html").ok()
    assert "for a barrier on 3 ranks" in (tmp_path / "r.html").read_text()


def test_one_that_does_not_wait_is_wrong():
    finished = job_on_threads(Measure, f"{BARRIER}:Honest", 3)
    assert finished.code == 1 and "ended before rank" in finished.rows[0]["note"]


def test_it_cannot_pass_a_gate_on_bandwidth():
    finished = job_on_threads(Measure, f"{BARRIER}:Barrier --min-busbw 1")
    assert finished.code == 1 and "UNKNOWN: a barrier has no busbw" in finished.out
