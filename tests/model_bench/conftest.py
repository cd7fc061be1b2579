import numpy as np
import pytest


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Alpaydin and Kaynak's handwritten digits, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    data, path = load_digits(), tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, images=data.images, labels=data.target)
    return path


@pytest.fixture(scope="session")
def few_digits(digits):
    """At 12 a step, the last batch is 5 samples: uneven on 2 workers and on 3."""
    data, path = np.load(digits), digits.with_name("few.npz")
    images, labels = data["images"], data["labels"]
    np.savez(path, x_train=images[:41], y_train=labels[:41], x_test=images[-9:], y_test=labels[-9:])
    return path


@pytest.fixture(scope="session")
def dark_and_light(tmp_path_factory):
    """A folder of images for each of two classes."""
    from matplotlib.image import imsave

    folder = tmp_path_factory.mktemp("images")
    for name, level in (("dark", 0.1), ("light", 0.9)):
        (folder / name).mkdir()
        for index in range(10):
            imsave(folder / name / f"{index}.png", np.full((9 + index, 12, 3), level))
    return folder
