"""Good logs, as Windows and spreadsheets save them, and with lines damaged."""

import csv
import io
import random
import time
from dataclasses import replace

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.common import GivenFacts
from allreduce_bench.importers.logs import read_log
from tests.importers.test_importers import HOROVOD, KUNGFU, NCCL, NCCL_2017
from tests.importers.test_mpi_logs import BARRIER, VALIDATED
from tests.importers.test_training_logs import STEPS
from tests.support.logs import log

TABLES = {
    "nccl": NCCL,
    "nccl_2017": NCCL_2017,
    "osu_validated": VALIDATED,
    "osu_barrier": BARRIER,
    **{
        name: log(name)
        for name in (
            *("nccl_per_iteration", "nccl_old_error_large", "nccl_wrong_exponent"),
            *("nccl_suite_with_gather", "nccl_split_groups", "rccl_algo_columns"),
            *("rccl_in_place_only", "osu_suite", "osu_long_np", "osu_nccl", "imb"),
        )
    },
}
LOGS = TABLES | {
    "horovod": HOROVOD,
    "kungfu_steps": STEPS + KUNGFU,
    **{name: log(name) for name in ("nccl_prepend_tuning", "nccl_json", "kungfu_horovod_result")},
}
PREFIXES = ["[1,0]<stdout>:", " 0: ", "[3] ", "> ", "wren01: ", "7 ", "1", "# ", "\x1b[32m"]


@pytest.fixture
def read(tmp_path):
    """The rows of a log, less their ids, and all that was said of it."""

    def read_(content, ranks=None):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            runs = read_log(tmp_path / "log", GivenFacts(ranks))
        except BadInput as error:
            return [], [str(error)]
        said = [words for run in runs for words in (run.failure, *run.warnings) if words]
        return [replace(row, run_id="") for run in runs for row in run.rows], said

    return read_


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", LOGS)
def test_as_windows_saves_it(read, name, encoding):
    rows, said = read(LOGS[name])
    assert rows
    assert read(f"Résumé\n{LOGS[name]}".replace("\n", "\r\n").encode(encoding)) == (rows, said)


def in_cells(text, delimiter, split):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows(
        [*split(line), "", ""] for line in text.splitlines()
    )
    return saved.getvalue()


def as_numbers(line, mark):
    def cell(word):
        is_fraction = word.replace(".", "", 1).isdecimal() and "." in word and "#" not in line
        return word.rstrip("0").rstrip(".").replace(".", mark) if is_fraction else word

    return map(cell, line.split())


@pytest.mark.parametrize(
    ("delimiter", "split"),
    [
        (",", lambda line: [line]),
        (",", lambda line: as_numbers(line, ".")),
        (";", lambda line: as_numbers(line, ",")),
        ("\t", lambda line: as_numbers(line, ",")),
    ],
    ids=["one column", "commas", "semicolons", "tabs"],
)
@pytest.mark.parametrize("name", TABLES)
def test_as_a_spreadsheet_saves_it(read, name, delimiter, split):
    assert read(in_cells(TABLES[name], delimiter, split)) == read(TABLES[name])


def damaged(text, chance):
    lines = text.splitlines(keepends=True)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(lines))
        cut = lines[at][: chance.randrange(len(lines[at]) + 1)]
        lines[at : at + 1] = chance.choice(
            [[cut + "\n"], [""], [lines[at]] * 2, [chance.choice(PREFIXES) + lines[at]]]
        )
    text = "".join(lines)
    return text[: chance.randrange(len(text) + 1)] if chance.random() < 0.2 else text


def figures(row):
    if hasattr(row, "img_sec"):
        return (row.img_sec,)
    # Only nccl-tests' rates prove its sizes: a digit put before one of OSU's makes another size.
    checked = (row.collective, row.size_bytes, row.busbw_gb_s) if "-tests" in row.source else ()
    return (row.equivalent_mean_gib_s or row.time_us, row.status == "ok", *checked)


@pytest.mark.parametrize("name", LOGS)
def test_damage_makes_up_no_figure_and_loses_no_row_in_silence(read, name):
    good, usual = read(LOGS[name])
    held = {figures(row) for row in good if row.status != "wrong"}
    table = [line for line in LOGS[name].splitlines() if line.strip()[:1].isdecimal()]
    for seed in range(60):
        text = damaged(LOGS[name], random.Random(seed))
        rows, said = read(text)
        assert {figures(row) for row in rows if row.status != "wrong"} <= held, text
        if name in TABLES and all(f"{line}\n" in text for line in table):
            assert len(rows) >= len(good) or set(said) - set(usual), text


@pytest.mark.parametrize(
    "piece", ["[", "1 ", "1 1.00 ", "Model: x\n", "a_perf ", '"', "OSU MPI ", "("]
)
def test_no_text_takes_long(read, piece):
    start = time.process_time()
    rows, _ = read(log("osu7_int") + NCCL.partition("# Out")[0] + piece * (100_000 // len(piece)))
    assert len(rows) == 5
    assert time.process_time() - start < 5
