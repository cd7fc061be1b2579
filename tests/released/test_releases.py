"""What each release promised. Its folder was written by that release, and is never regenerated."""

import copy
import csv
import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from allreduce_bench.cases.case import Case
from allreduce_bench.results.reading import read_results
from allreduce_bench.results.writing import format_cell
from model_bench.checkpoint import read_position
from tests.released.surface import surface
from tests.support.results import collective_row
from tests.support.running import train
from tests.support.threads import on_threads

FIRST = Path(__file__).parent / "0af650e"
PROMISED = json.loads((FIRST / "surface.json").read_text())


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


def test_a_row_is_still_a_plain_object():
    row = collective_row()
    row.mine = 1
    assert vars(row)["time_us"] == asdict(row)["time_us"] == 10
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


@pytest.mark.parametrize("name", ["collective", "training", "links", "samples"])
def test_its_results_open_whole(name):
    path = FIRST / "results" / f"{name}.csv"
    results = read_results([path])
    assert results.warnings == []
    assert bool(results.environments) == (name == "collective")
    for row, saved in zip(results.rows, csv.DictReader(path.read_text().splitlines()), strict=True):
        read = {name: format_cell(value) for name, value in row.cells().items()}
        assert {name: read[name] for name in saved} == saved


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
