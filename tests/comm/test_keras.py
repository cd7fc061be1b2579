"""Keras on two ranks, also where they differ in their gradients, their data or their steps."""

import pytest

from tests.support.running import seen_by_each

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["tensorflow", "torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def seen(backend, request, tmp_path_factory):
    """TensorFlow runs on one host, and PyTorch between two."""
    folder = tmp_path_factory.mktemp("seen")
    is_local = backend == "tensorflow"
    launcher = "horovodrun -np 2" if is_local else request.getfixturevalue("cluster").mpirun(1, 1)
    program = f"env KERAS_BACKEND={backend} python -m tests.programs.keras_agreement {folder}"
    return seen_by_each(folder, [f"{launcher} {program}"])


def test_fit_ends_with_the_weights_of_one_process(seen, backend):
    first, second = (own["fitting"] for own in seen)
    for own in (first, second):
        assert own["together"] < 1e-6 and own["unbuilt"] == 0 and own["saved"] == "SGD"
        assert "only once" in own["twice"] and "LossScaleOptimizer" in own["scaled outside"]
        assert "drifted apart" in own["no averaging"]
    assert second["no broadcast"] > 0.01
    if backend == "tensorflow":
        assert "jit_compile=False" in first["xla"]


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
