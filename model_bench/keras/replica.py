"""One copy of the model with its optimizer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from model_bench.keras.feeds import Batch
from model_bench.keras.runtime import Tensor, keras, tf
from model_bench.keras.tasks import Task
from model_bench.settings import Settings
from model_bench.trainer import StepResult

T = TypeVar("T")
Offer = Callable[[list[Tensor]], None]  # hands a tensor per variable to the exchange


def make_optimizer(settings: Settings) -> Any:
    rate = settings.effective_learning_rate
    if settings.optimizer == "adam":
        return keras.optimizers.Adam(rate)
    return keras.optimizers.SGD(rate, 0.9 if settings.optimizer == "momentum" else 0.0)


def optimizer_slots(optimizer: Any) -> list[list[Tensor]]:
    """Return the optimizer's per-variable state: a list for each kind, in the variables' order."""
    kinds = ("momentum", "velocity")
    slots = [[slot for slot in optimizer.variables if slot.path.endswith(kind)] for kind in kinds]
    return [kind for kind in slots if kind]


class Replica:
    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.model = task, task.model
        self.variables: list[Tensor] = list(self.model.trainable_variables)
        self.counts = [math.prod(variable.shape) for variable in self.variables]
        self.optimizer = make_optimizer(settings)
        self.optimizer.build(self.variables)
        self._eager = settings.eager
        plain = self._loss_and_gradients
        self._differentiate = (
            tf.function(plain, jit_compile=True, autograph=False) if settings.xla else plain
        )
        self.count_correct = self.compile(self._count_correct)

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return the function as a TensorFlow graph, or unchanged under --eager."""
        compiled: Callable[..., T] = tf.function(function, autograph=False)
        return function if self._eager else compiled

    def compute_gradients(self, batch: Batch) -> tuple[list[Tensor], StepResult]:
        gradients: list[Tensor] = []
        return gradients, self.offer_gradients(batch, gradients.extend)

    def offer_gradients(self, batch: Batch, offer: Offer) -> StepResult:
        """Compute the batch's gradients, and pass them to `offer`."""
        loss, gradients = self._differentiate(batch)
        # Stateful ops run in the order they are created, so an offer after the timestamp would
        # wait for the whole backward pass.
        offer(gradients)
        with tf.control_dependencies(gradients):
            return StepResult(loss, tf.timestamp())

    def apply_gradients(self, gradients: Sequence[Tensor]) -> None:
        self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))

    def train(self, batch: Batch) -> StepResult:
        """Compute and apply the gradients. Under tf.distribute, Keras sums them in between."""
        gradients, result = self.compute_gradients(batch)
        self.apply_gradients(gradients)
        return result

    def state_variables(self) -> list[Tensor]:
        """Return what a broadcast or a checkpoint carries, which excludes the learning rate."""
        slots = [slot for kind in optimizer_slots(self.optimizer) for slot in kind]
        return [*self.model.weights, self.optimizer.iterations, *slots]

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
    """Return the tensors concatenated into one flat tensor of `dtype`."""
    parts = [tf.cast(tf.reshape(tensor, [-1]), dtype) for tensor in tensors]
    return parts[0] if len(parts) == 1 else tf.concat(parts, 0)


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Split a flat tensor into tensors with the shapes and dtypes of `like`."""
    counts = [math.prod(variable.shape) for variable in like]
    parts = [flat] if len(like) == 1 else tf.split(flat, counts)
    return [
        tf.cast(tf.reshape(part, v.shape), v.dtype) for part, v in zip(parts, like, strict=True)
    ]
