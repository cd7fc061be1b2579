"""A dataset's samples as tensors."""

from abc import ABC, abstractmethod

from allreduce_bench.cases.dtypes import Array
from model_bench.datasets import Arrays, Dataset, ImageFolder, Shape
from model_bench.keras.framework import Tensor, tf


class Images(ABC):
    def __init__(self, data: Dataset) -> None:
        self.labels = data.labels

    @abstractmethod
    def images(self, samples: Tensor, shape: Shape) -> Tensor:
        """These samples, scaled to at most 1, in the model's input shape."""

    def blame(self, samples: Array, shape: Shape) -> str | None:
        """The file that keeps these samples from loading."""
        return None


def images_of(data: Dataset) -> Images:
    if isinstance(data, Arrays):
        return _InMemory(data)
    assert isinstance(data, ImageFolder)
    return _InFiles(data)


class _InMemory(Images):
    def __init__(self, data: Arrays) -> None:
        super().__init__(data)
        self._shape, self._scale = data.images.shape[1:], data.scale
        with tf.device("CPU"):
            # A variable, since a constant would be copied into every graph that reads it.
            self._images = tf.Variable(data.take_images(), trainable=False)

    def images(self, samples: Tensor, shape: Shape) -> Tensor:
        batch = tf.cast(tf.gather(self._images, samples), tf.float32) / self._scale
        if len(shape) != 3:
            return tf.reshape(batch, [-1, *shape])
        if shape[:2] != self._shape[:2]:
            batch = tf.image.resize(batch, shape[:2])
        return tf.tile(batch, [1, 1, 1, shape[2] // self._shape[2]])


class _InFiles(Images):
    def __init__(self, data: ImageFolder) -> None:
        super().__init__(data)
        self._files = data.files
        self._paths = tf.constant([bytes(file) for file in data.files])

    def images(self, samples: Tensor, shape: Shape) -> Tensor:
        def load(path: Tensor) -> Tensor:
            image = tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False)
            resized = tf.image.resize(image, shape[:2]) / 255
            return resized if shape[2] == 3 else tf.image.rgb_to_grayscale(resized)

        signature = tf.TensorSpec(shape, tf.float32)
        return tf.map_fn(load, tf.gather(self._paths, samples), fn_output_signature=signature)

    def blame(self, samples: Array, shape: Shape) -> str | None:
        for sample in samples:
            try:
                self.images([sample], shape)
            except tf.errors.OpError:
                return str(self._files[sample])
        return None
