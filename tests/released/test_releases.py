"""What each release promised. Its folder was written by that release, and is never regenerated."""

import copy
import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from allreduce_bench.cases.case import Case
from allreduce_bench.results.cells import format_cell
from allreduce_bench.results.finding_files import FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.reading import read_results
from model_bench.checkpoint import read_position
from tests.released.surface import surface
from tests.support.results import collective_row
from tests.support.running import in_process, read_rows, run, train
from tests.support.threads import on_threads

FIRST = Path(__file__).parent / "0af650e"
LATEST = Path(__file__).parent / "b542ffd"
# Each release kept the documented names of the one before, so the latest holds them all.
PROMISED = json.loads((LATEST / "surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_every_flag_is_kept_with_its_default(today, command):
    promised, flags = PROMISED["flags"][command], today["flags"][command]
    assert {name: flags.get(name) for name in promised} == promised
    assert not [
        name for name, (_, required, _) in flags.items() if required and name not in promised
    ]


def test_every_python_name_is_kept_with_its_parameters(today):
    for name, promised in PROMISED["python"].items():
        parameters = today["python"][name]
        assert parameters[: len(promised)] == promised, name
        assert all("=" in added for added in parameters[len(promised) :]), name
    assert set(PROMISED["row attributes"]) <= set(today["row attributes"])


def test_a_row_can_be_copied_and_sent_to_another_rank():
    row = collective_row()
    assert pickle.loads(pickle.dumps(row)) == copy.deepcopy(row) == row


def test_what_a_backend_is_handed_is_kept():
    def use(world):
        world.barrier()
        place = (world.rank, world.size, world.local_rank, world.comm)
        return place, world.allgather(world.rank), world.broadcast(world.rank)

    assert on_threads(2, use)[1] == ((1, 2, 1, None), [0, 1], 0)
    case = Case((3,))
    settings = (case.counts, case.collective.name, case.dtype, case.op, case.in_place)
    assert settings == ((3,), "allreduce", np.float32, "sum", False)


@pytest.mark.parametrize("schema", PROMISED["columns"])
def test_every_column_is_kept_in_its_place(today, schema):
    promised = PROMISED["columns"][schema]
    assert today["columns"][schema][: len(promised)] == promised


@pytest.mark.parametrize(
    "path", sorted(FIRST.parent.glob("*/*/*.csv")), ids=lambda path: "/".join(path.parts[-3:])
)
def test_its_results_open_whole(path):
    results = read_results([path])
    assert results.warnings == []
    has_metadata = path.with_name(f"{path.name}.meta.jsonl").exists()
    assert set(results.environments) == {row.run_id for row in results.rows if has_metadata}
    assert results.rows
    for row, saved in zip(results.rows, csv.DictReader(path.read_text().splitlines()), strict=True):
        read = {name: format_cell(value) for name, value in row.cells().items()}
        assert {name: read[name] for name in saved} == saved


@pytest.mark.parametrize(
    "path", sorted(LATEST.glob("*/findings.json")), ids=lambda path: path.parent.name
)
def test_its_findings_keep_their_form_and_may_be_replaced(path, tmp_path):
    saved = json.loads(path.read_text())
    copied = Path(shutil.copy(path, tmp_path))
    with FindingFiles(saved["command"], {"json": copied}, print).collecting() as findings:
        for values in saved["findings"]:
            fields = dict(values)
            first = [fields.pop(name) for name in ("check", "status", "message")]
            findings.append(Finding(*first, **fields))
        assert json.loads(copied.read_text())["verdict"] == "unknown"
    assert json.loads(copied.read_text()) == saved


def test_its_replay_is_compared_and_reported(tmp_path):
    saved = LATEST / "replay" / "replay.csv"
    old, new = ("--old-label", "first"), ("--new-label", "second")
    compared = in_process("compare", saved, saved, *old, *new, "--threshold", 1000).ok()
    assert "mpi all calls=3 bytes=267264" in compared.out
    in_process("report", saved, "-o", tmp_path / "report.html").ok()
    assert "trace.json" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.alone
def test_its_accept_folder_is_a_baseline_and_keeps_its_rows(cluster, tmp_path):
    folder = shutil.copytree(LATEST / "accepted", tmp_path / "accepted")
    before = {path.name: read_rows(path) for path in folder.glob("*.csv")}
    flags = f"{cluster.flags(1, 1, 1)} --out {folder} --baseline {folder}"
    finished = run(f"{cluster.on()} python -m allreduce_bench accept {flags}")
    # The rates are another machine's, so the comparison may go either way, but it must be made.
    findings = json.loads((folder / "findings.json").read_text())["findings"]
    compared = [found["unit"] for found in findings if found["check"] == "baseline"]
    assert "GB/s" in compared, finished
    assert not [found for found in findings if found["status"] == "unknown"], finished
    for name, rows in before.items():
        now = read_rows(folder / name)
        assert [{column: row[column] for column in rows[0]} for row in now[: len(rows)]] == rows
    assert len(read_rows(folder / "links.csv")) == 2 * len(before["links.csv"])


def test_its_checkpoint_opens():
    position = read_position(FIRST)
    found = (position.model, position.optimizer, position.seed, position.passes)
    assert found == ("tests.support.models:normalised", "adam", 5, 0)


@pytest.mark.slow
def test_training_goes_on_from_its_checkpoint_as_it_did_in_that_release(tmp_path):
    shutil.copy(FIRST / "checkpoint.npz", tmp_path)
    model = "--model tests.support.models:normalised --optimizer adam --learning-rate 0.05"
    steps = "--batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2 --num-iters 2"
    finished = train(f"{model} {steps} --checkpoint-dir {tmp_path}").ok()
    assert "at step 5" in finished.out
    assert float(finished.rows[0]["loss"]) == pytest.approx(0.639344, rel=1e-4)  # afresh, 0.944
