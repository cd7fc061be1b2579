"""Keras on ranks that differ in their gradients, their data or their steps."""

import pytest

from tests.support.running import mpirun, seen_by_each

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["tensorflow", "torch"])
def seen(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    command = f"{mpirun(2)} python -m tests.programs.keras_agreement {folder}"
    return seen_by_each(folder, [command], {"KERAS_BACKEND": request.param})


def test_a_missing_gradient_counts_as_zero_unless_no_rank_has_it(seen):
    for own in seen:
        assert own["different_gradients"] == pytest.approx([0, 0], abs=1e-6)
        assert own["different_variables"] == [-1, -2, -1]


def test_every_callback_sees_the_metrics_and_statistics_of_all_ranks(seen):
    first, second = (own["stopping_early"] for own in seen)
    assert first["history"] == second["history"] and first["weights"] == second["weights"]
    assert 1 < len(first["epochs"]) < 30
    assert first["epochs"][0]["moving mean"] == pytest.approx(first["first moving mean"], abs=1e-6)
    for epoch, other in zip(first["epochs"], second["epochs"], strict=True):
        assert (epoch["logs"], epoch["moving mean"]) == (other["logs"], other["moving mean"])
        validation = {name: epoch["logs"][f"val_{name}"] for name in ("loss", "auc")}
        assert validation == pytest.approx(epoch["alone"], rel=1e-5)


def test_unequal_steps_are_named_on_every_rank(seen):
    told = "the ranks take unequal numbers of steps: rank 0 began another step, while rank 1"
    for own in seen:
        assert f"{told} ran out of batches" in own["out_of_step"]["fewer batches"]
        assert f"{told} stopped training" in own["out_of_step"]["fewer epochs"]


def test_one_rank_may_validate_or_evaluate_alone(seen):
    first, second = (own["out_of_step"] for own in seen)
    assert first["one validates"]["loss"] == second["one validates"]["loss"]
    assert len(first["one validates"]["val_loss"]) == 2
    assert "evaluate" not in first["left on the model"]
