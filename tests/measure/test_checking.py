import numpy as np
import pytest

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import DTYPES, OPS, dtype_named
from allreduce_bench.cli.measure import Measure
from allreduce_bench.measure.checking import pattern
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


def test_in_place_data_stays_right_through_many_steps():
    flags = "--dtype float16,float32 --op sum,prod,avg --sizes 1K --steps 200 --in-place"
    finished = job_on_threads(Measure, f"--backend {FAULTS}:RefusesOverflow {flags}", 3).ok()
    assert finished.column("status") == ["ok"] * 6


@pytest.mark.parametrize("ranks", [2, 7, 300])
@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("name", DTYPES)
def test_the_answer_is_exact_in_the_type_and_changes_between_rounds(name, op, ranks):
    case = Case((1,), dtype=dtype_named(name), op=op)
    totals = []
    for round_ in (0, 1):
        terms = np.array([pattern(case, rank, ranks, round_) for rank in range(ranks)])
        in_type = OPS[op].reduce(terms[::-1].astype(case.dtype), dtype=case.dtype)
        assert (in_type.astype(np.int64) == OPS[op].reduce(terms)).all()
        assert (terms[0] != terms[1]).any()
        totals.append(in_type)
    assert (totals[0] != totals[1]).mean() > 0.9
