"""model_bench on a model whose backward pass stops halfway until a bucket has been sent."""

import sys
import threading

from model_bench.cli import main

SENT = threading.Event()


def wait_for_a_bucket(gradient):
    assert SENT.wait(20), "nothing was sent during the backward pass"
    return gradient


def gated():
    from model_bench.keras.exchange import overlapped
    from model_bench.keras.framework import keras, tf

    run_on = overlapped.run_on
    overlapped.run_on = lambda *arguments: (SENT.set(), run_on(*arguments))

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


sys.exit(main())
