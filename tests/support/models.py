"""Models for `--model module:function`."""

import os
import time

from model_bench.keras.models import ModelMaker
from model_bench.keras.runtime import keras, tf
from model_bench.settings import Settings
from tests.support.patches import SENT

DELAY_SECONDS = 0.15


class Delay(keras.layers.Layer):
    def call(self, images):
        done = tf.numpy_function(lambda: time.sleep(DELAY_SECONDS) is None, [], tf.bool)
        with tf.control_dependencies([done]):
            return tf.identity(images)

    def compute_output_shape(self, shape):
        return shape


def slow_on_rank_1():
    """SmallCNN, with a sleep in every step of one rank."""
    model = ModelMaker(Settings(model="SmallCNN"), None)().model
    if os.environ["OMPI_COMM_WORLD_RANK"] != "1":
        return model
    return keras.Sequential([keras.Input(model.input_shape[1:]), Delay(), *model.layers])


def gated():
    """Its backward pass stops halfway until a bucket has been sent."""

    def wait_for_a_bucket(gradient):
        assert SENT.wait(20), "nothing was sent during the backward pass"
        return gradient

    @tf.custom_gradient
    def gate(values):
        def backward(gradient):
            passed = tf.numpy_function(wait_for_a_bucket, [gradient], tf.float32, stateful=False)
            return tf.ensure_shape(passed, gradient.shape)

        return tf.identity(values), backward

    layers = keras.layers
    return keras.Sequential(
        [keras.Input((6,)), layers.Dense(5), layers.Lambda(gate), layers.Dense(3)]
    )


def normalised():
    layers = keras.layers
    return keras.Sequential(
        [keras.Input((6,)), layers.Dense(5), layers.BatchNormalization(), layers.Dense(3)]
    )


def normalised_task():
    return ModelMaker(Settings(model=f"{__name__}:normalised"), None)()


def two_inputs():
    """An output per token, for sequences of any length."""
    tokens, mask = (keras.Input((None,), dtype="int32", name=name) for name in ("tokens", "mask"))
    hidden = keras.layers.Embedding(9, 4)(tokens) * keras.ops.cast(mask[..., None], "float32")
    return keras.Model({"tokens": tokens, "mask": mask}, keras.layers.Dense(9)(hidden))


def with_batch_and_loss():
    batch = {name: tf.ones((3, 5), tf.int32) for name in ("tokens", "mask")}, tf.fill((3, 5), 7.0)
    return two_inputs(), batch, lambda right, found: right + 0 * found[..., 0]


def two_widths():
    """Either input could be the tokens."""
    inputs = [keras.Input((width,), dtype="int32") for width in (3, 7)]
    tables = [keras.layers.Embedding(9, 4)(one) for one in inputs]
    return keras.Model(inputs, keras.layers.Concatenate(axis=1)(tables))
