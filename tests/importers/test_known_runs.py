"""One run counts once, in whatever form and however often it is imported."""

import shutil

import pytest

from tests.importers.test_importers import HOROVOD, NCCL, OSU
from tests.importers.test_nccl_logs import PLAIN
from tests.importers.test_training_logs import STEPS
from tests.support.logs import FOLDER, facts, launches, log
from tests.support.running import in_process, read_rows

PAIRS = 'test,G,nodes,avg_bus_bw_GBs\nsendrecv_perf,1,"n[1,4]",\n' + "".join(
    f'sendrecv_perf,1,"n[{a},{b}]",13.{a}{b}\n' for a, b in ((1, 2), (1, 3), (2, 3))
)
KUNGFU = (
    f"{STEPS}step 2, took 0.20s, equivalent data rate: 2.00GiB/s\n"
    'RESULT: 3.000000 +-1.96 (GiB/s) {"method":"NCCL","np":2,"model":"ResNet50","fuse":false}\n'
)
# The JSON has six decimals, where the table has one or two.
JSON = log("nccl_json", ("900.0", "900.004321"), ("13.981013", "13.980946"))
GROWING = {
    "nccl": NCCL * 2,
    "osu": f"$ mpirun -np 4 ./osu_allgather\n{OSU}",
    "imb": log("imb"),
    "pairs": PAIRS,
    "horovod": HOROVOD,
}


@pytest.mark.parametrize("name", GROWING)
def test_a_log_that_is_imported_after_each_of_its_lines(imported, tmp_path, name):
    whole = imported(GROWING[name]).ok()
    (tmp_path / "r.csv").unlink()
    lines = GROWING[name].splitlines(keepends=True)
    for count in [*range(1, len(lines) + 1), len(lines) - 2]:
        grown = imported("".join(lines[:count]))
    columns = " ".join(whole.rows[0].keys() - {"run_id"})
    assert sorted(facts(grown, columns)) == sorted(facts(whole, columns))
    assert launches(grown) == launches(whole)


def test_the_rest_of_a_run_keeps_its_label(imported):
    imported(NCCL.partition("   2000000")[0], "--label", "first").ok()
    assert imported(NCCL, "--label", "second").ok().column("label") == ["first"] * 4


def test_kungfus_mean_changes_as_its_log_grows(imported, tmp_path):
    path, columns = tmp_path / "r.csv", "steps time_us equivalent_mean_gib_s workload"
    whole = facts(imported(KUNGFU).ok(), columns)
    path.unlink()
    imported(STEPS, "--label", "first").ok()
    header, row = path.read_text().splitlines()
    path.write_text(f"{header},remark\n{row},mine\n")
    other = imported(KUNGFU.replace("4.00", "5.00").replace("3.0", "3.5")).ok().rows[1]
    assert imported(KUNGFU.partition("RESULT")[0]).ok().column("steps") == ["2", "2"]
    for text in (KUNGFU, KUNGFU, STEPS):
        grown = imported(text).ok()
        assert (facts(grown, columns)[:1], grown.rows[1:]) == (whole, [other])
        assert (grown.rows[0]["label"], grown.rows[0]["remark"]) == ("first", "mine")


@pytest.mark.parametrize("logs", [[STEPS, KUNGFU], [KUNGFU, STEPS]])
def test_part_of_kungfus_log_and_all_of_it_in_one_command(tmp_path, logs):
    paths = [tmp_path / "a.log", tmp_path / "b.log"]
    for path, text in zip(paths, logs, strict=True):
        path.write_text(text)
    in_process("import", *paths, "--csv", tmp_path / "r.csv").ok()
    assert [row["equivalent_mean_gib_s"] for row in read_rows(tmp_path / "r.csv")] == ["3"]


@pytest.mark.parametrize("logs", [[PLAIN, JSON], [JSON, PLAIN], [PLAIN + JSON, JSON, PLAIN]])
def test_a_table_and_its_json(imported, logs):
    for text in logs:
        assert len(imported(text).ok().rows) == 2


def test_a_table_and_its_json_in_one_command(tmp_path):
    paths = [tmp_path / "r.log", tmp_path / "r.json"]
    for path, text in zip(paths, (PLAIN, JSON), strict=True):
        path.write_text(text)
    finished = in_process("import", *paths, "--csv", tmp_path / "r.csv").ok()
    assert (
        finished.out
        == f"Imported 2 rows of 1 run into {tmp_path}/r.csv; skipped 1 run that it already had\n"
    )
    assert len(read_rows(tmp_path / "r.csv")) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PLAIN, log("nccl_json", ("900.0", "899.9"), ("13.981013", "13.982567"))),
        (NCCL, NCCL.replace("200.0", "200.1")),
        (NCCL, NCCL.replace("sum", "max")),
        (GROWING["osu"], GROWING["osu"].replace("-np 4", "-np 8")),
        (GROWING["osu"], GROWING["osu"].replace("8  2.00\n", "")),
        (HOROVOD, HOROVOD.replace("+-19.6", "+-9.6")),
        (PAIRS, PAIRS.replace("13.23", "13.24")),
        (PAIRS, PAIRS.replace(",1,", ",8,")),
        (PAIRS, PAIRS.replace("13.12", "").replace("13.13", "").replace("13.23", "")),
    ],
)
def test_runs_that_are_nearly_alike_are_two(imported, first, second):
    imported(first).ok()
    assert launches(imported(second).ok()) == 2


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("nccl_blocking", []),
        ("osu7_int", []),
        ("rccl_all_types", ["ok", "ok"]),  # of a type that it left out
        ("nccl_old_error_large", ["wrong", "wrong"]),  # which it took for right
    ],
)
def test_a_log_that_the_first_release_imported(imported, tmp_path, name, added):
    shutil.copy(FOLDER.parent / "imported_by_0af650e" / f"{name}.csv", tmp_path / "r.csv")
    before = len(read_rows(tmp_path / "r.csv"))
    for _ in range(2):
        finished = imported(log(name)).ok()
        assert (launches(finished), finished.column("status")[before:]) == (1, added)


def test_a_csv_that_cannot_be_searched_for_the_run_is_not_added_to(imported, tmp_path):
    imported(NCCL).ok()
    path = tmp_path / "r.csv"
    path.write_text(path.read_text().replace(",160,", ",1x0,"))
    finished = imported(NCCL)
    assert "Correct that cell" in finished.error() and len(finished.rows) == 4
