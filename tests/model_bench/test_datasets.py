"""Data as people really lay it out is read rightly, or refused."""

import numpy as np
import pytest

from allreduce_bench.errors import BadInput
from model_bench.datasets import open_dataset

LABELS = np.arange(12) % 2


def folder(path, layout):
    """Each word is a file to make, or a folder to put three images in."""
    for name in layout.split():
        files = [path / name] if "." in name[1:] else [path / name / f"{n}.png" for n in range(3)]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
    return open_dataset(path, needs_test=True)


def archive(path, **arrays):
    np.savez(path / "data.npz", **arrays)
    return open_dataset(path / "data.npz", needs_test=True)


@pytest.mark.parametrize(
    "layout",
    [
        "train/cat train/dog test/cat test/dog",
        "Training/cat Training/dog Testing/cat Testing/dog",
        "train/cat train/dog test/Cat test/DOG",
        "train/cat train/dog valid/cat valid/dog",
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/cat seg_test/dog",
        "train/cat/images train/dog/images val/cat val/dog train/cat/.ipynb_checkpoints/0.png",
    ],
)
def test_parts_under_any_of_their_names(tmp_path, layout):
    data = folder(tmp_path, layout)
    assert (data.classes, list(data.labels[data.test])) == (2, [0, 0, 0, 1, 1, 1])
    assert next(data.description()) == "2 classes, with training+test samples: cat 3+3, dog 3+3"


def test_a_class_may_be_called_train(tmp_path):
    assert folder(tmp_path, "car plane train").classes == 3


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        ("train/a train/b valid/a valid/b test/a test/b", "Not used: valid"),
        ("train/a train/b test", "Not used: test"),
        ("a b a/labels.txt", "1 file in"),
        ("a b c/notes.txt", "holds no images, so it is not a class"),
    ],
)
def test_what_is_not_used_is_said(tmp_path, layout, said):
    assert said in "\n".join(folder(tmp_path, layout).description())


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("setA/cat setA/dog setB/cat setB/dog", "look like parts"),
        ("train test", "look like parts"),
        ("trainA trainB testA testB", "look like parts"),
        ("cat dog test", "look like parts"),
        ("rose tulip flowers/rose flowers/tulip", "look like parts"),
        ("PetImages/Cat PetImages/Dog", "give .*PetImages"),
        ("cat dog test/cat test/dog", "cannot tell which"),
        ("train/cat train/dog test/cats test/dog", "no training sample has: cats"),
        ("cat Cat dog", "two folders named cat"),
        ("cat dog cat/9.webp", "9.webp. Convert"),
        ("cat dog dog/9.TIF", "9.TIF. Convert"),
    ],
)
def test_a_layout_that_could_mislead_is_refused(tmp_path, layout, cause):
    with pytest.raises(BadInput, match=cause):
        folder(tmp_path, layout)


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_val y_val",
        "X_train Y_train X_valid Y_valid",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "x y x_test y_test",
    ],
)
def test_a_test_part_under_any_of_its_names(tmp_path, names):
    arrays = [np.ones((12, 5, 5)), LABELS, np.ones((4, 5, 5)), np.eye(2)[LABELS[:4]]]
    data = archive(tmp_path, **dict(zip(names.split(), arrays, strict=True)))
    assert (data.train.size, list(data.labels[data.test])) == (12, [0, 1, 0, 1])


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 6, 1), (4, 4, 3), (9, 9, 13)])
def test_channels_first_and_last_give_the_same_images(tmp_path, shape):
    images = np.random.default_rng(0).random((12, *shape))
    for given in (images, images.transpose(0, 3, 1, 2)):
        data = archive(tmp_path, x=given, y=LABELS)
        assert data.shape == shape
        assert np.array_equal(data.images, images)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": np.ones((12, 7, 8, 9)), "x_test": np.ones((12, 7, 8, 9))}, "first or last"),
        ({"y_test": LABELS + 1}, "no training sample has: 2"),
        ({"y_train": np.arange(12), "x_test": None}, "are not classes"),
        ({"y_train": LABELS / 3}, "not whole numbers"),
        ({"y_train": np.ones((12, 2))}, "not one-hot"),
        ({"x_test": np.full((12, 5, 5), 255)}, "Scale both alike"),
    ],
)
def test_arrays_that_could_mislead_are_refused(tmp_path, changes, cause):
    images = np.ones((12, 5, 5))
    arrays = {"x_train": images, "y_train": LABELS, "x_test": images, "y_test": LABELS}
    with pytest.raises(BadInput, match=cause):
        archive(tmp_path, **{k: v for k, v in (arrays | changes).items() if v is not None})


def test_arrays_that_are_not_used_are_said(tmp_path):
    data = archive(tmp_path, x=np.ones((12, 5, 5)), y=LABELS, x_test=np.ones((2, 5, 5)))
    assert "Not used: x_test" in data.description()
