"""One copy of the model with its optimizer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from allreduce_bench.cases.dtypes import Array
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor, keras, tf
from model_bench.keras.tasks import Task
from model_bench.settings import Settings

T = TypeVar("T")
Offer = Callable[[list[Tensor]], None]


class Outcome(NamedTuple):
    loss: Tensor  # this worker's weighted part
    computed_at: Tensor  # the wall clock when its gradients were ready


def make_optimizer(settings: Settings) -> Any:
    if settings.optimizer == "adam":
        return keras.optimizers.Adam(settings.rate)
    return keras.optimizers.SGD(settings.rate, 0.9 if settings.optimizer == "momentum" else 0.0)


def slots_of(optimizer: Any) -> list[list[Any]]:
    """The optimizer's per-variable state: a list for each kind, in the variables' order."""
    kinds = ("momentum", "velocity")
    slots = [[slot for slot in optimizer.variables if slot.path.endswith(kind)] for kind in kinds]
    return [kind for kind in slots if kind]


class Replica:
    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.model = task, task.model
        self.variables: list[Any] = list(self.model.trainable_variables)
        self.counts = [math.prod(variable.shape) for variable in self.variables]
        self.optimizer = make_optimizer(settings)
        self.optimizer.build(self.variables)
        self._eager = settings.eager
        self._differentiate: Callable[[Batch], tuple[Tensor, list[Tensor]]] = (
            self._loss_and_gradients
        )
        if settings.xla:
            self._differentiate = tf.function(
                self._differentiate, jit_compile=True, autograph=False
            )
        self.count_correct = self.compile(self._count_correct)

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        compiled: Callable[..., T] = tf.function(function, autograph=False)
        return function if self._eager else compiled

    def gradients(self, batch: Batch) -> tuple[list[Tensor], Outcome]:
        gradients: list[Tensor] = []
        return gradients, self.offer_gradients(batch, gradients.extend)

    def offer_gradients(self, batch: Batch, offer: Offer) -> Outcome:
        loss, gradients = self._differentiate(batch)
        # Stateful ops run in the order they are made, so one made after the timestamp would
        # wait for the whole backward pass.
        offer(gradients)
        with tf.control_dependencies(gradients):
            return Outcome(loss, tf.timestamp())

    def apply(self, gradients: Sequence[Tensor]) -> None:
        self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))

    def state(self) -> list[Any]:
        """All that a broadcast or a checkpoint carries. The learning rate is a setting."""
        slots = [slot for kind in slots_of(self.optimizer) for slot in kind]
        return [*self.model.weights, self.optimizer.iterations, *slots]

    def snapshot(self) -> list[Array]:
        return [np.array(variable.numpy()) for variable in self.state()]

    def restore(self, values: Sequence[Array]) -> None:
        for variable, value in zip(self.state(), values, strict=True):
            variable.assign(value.copy())

    def _loss_and_gradients(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        with tf.GradientTape() as tape:
            losses = self.task.losses(batch.labels, self.model(batch.inputs, training=True))
            loss = tf.reduce_sum((losses + sum(self.model.losses)) * batch.weights)
        gradients = tape.gradient(loss, self.variables, unconnected_gradients="zero")
        return loss, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def _count_correct(self, batch: Batch) -> Tensor:
        guesses = tf.argmax(self.model(batch.inputs, training=False), axis=1, output_type=tf.int32)
        return tf.math.count_nonzero((guesses == batch.labels) & (batch.weights > 0))


def flatten(tensors: Sequence[Tensor], dtype: str = "float32") -> Tensor:
    parts = [tf.cast(tf.reshape(tensor, [-1]), dtype) for tensor in tensors]
    return parts[0] if len(parts) == 1 else tf.concat(parts, 0)


def unflatten(flat: Tensor, like: Sequence[Any]) -> list[Tensor]:
    counts = [math.prod(variable.shape) for variable in like]
    parts = [flat] if len(like) == 1 else tf.split(flat, counts)
    return [
        tf.cast(tf.reshape(part, v.shape), v.dtype) for part, v in zip(parts, like, strict=True)
    ]
