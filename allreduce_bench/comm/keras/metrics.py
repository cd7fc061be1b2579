"""Combining the ranks' metrics and statistics at an epoch's end, before any callback sees them."""

import zlib

import keras
import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.keras.gradients import average
from allreduce_bench.comm.keras.stages import Stage, all_at_stage
from allreduce_bench.errors import BadInput

Logs = dict[str, object]
Variables = list[keras.Variable]


class MetricsHooks:
    """Replacements for two methods of a model, which combine the ranks' logs during one `fit`.

    Keras calls callbacks in their order, so ours may come after one that has already decided to
    stop. But it makes the logs of training and of validation in one method, before any is called.
    """

    def __init__(self, model: keras.Model, comm: Communicator) -> None:
        left_over = getattr(model.evaluate, "__self__", None)
        if isinstance(left_over, MetricsHooks):  # by a `fit` that raised
            left_over.remove()
        self._model, self._comm = model, comm
        self._keras_evaluate, self._keras_logs = model.evaluate, model._get_metrics_result_or_logs
        self._depth = 0  # how many calls of `evaluate` are in progress
        self._expected: dict[int, Stage] = {}  # by depth
        ours = {"evaluate": self._evaluate, "_get_metrics_result_or_logs": self._make_logs}
        self._replaced = {name: vars(model).get(name) for name in ours}
        vars(model).update(ours)

    def remove(self) -> None:
        for name, method in self._replaced.items():
            del vars(self._model)[name]
            if method:
                vars(self._model)[name] = method

    def combine_next_logs(self, stage: Stage) -> None:
        """Combine the next logs, but not those of an `evaluate` that a callback runs meanwhile."""
        self._expected[self._depth] = stage

    def _evaluate(self, *arguments: object, **keywords: object) -> object:
        self._depth += 1
        try:
            return self._keras_evaluate(*arguments, **keywords)
        finally:
            self._expected.pop(self._depth, None)
            self._depth -= 1

    def _make_logs(self, last_step: Logs) -> object:
        """Return the logs over all ranks if `combine_next_logs` asked for that, or else our own."""
        stage = self._expected.pop(self._depth, None)
        if not (stage and all_at_stage(self._comm, stage)):
            return self._keras_logs(last_step)
        if stage is Stage.LAST_BATCH_END:
            _average_statistics(self._comm, self._model.non_trainable_weights)
        variables = self._model.metrics_variables
        own = [*map(as_array, variables)]
        self._require_same_metrics(stage, [values.shape for values in own])
        _assign(variables, _pool_state(self._comm, variables, own))
        try:
            return self._average_logs(stage, self._keras_logs(last_step))
        finally:
            _assign(variables, own)  # a metric that is never reset must not count others twice

    def _average_logs(self, stage: Stage, logs: Logs) -> object:
        """Average the logs too, as a custom `train_step` may return values from no metric."""
        leaves = keras.tree.flatten(logs)
        numbers = {i: as_array(x).astype(np.float64) for i, x in enumerate(leaves) if _is_number(x)}
        shapes = [(index, values.shape) for index, values in numbers.items()]
        self._require_same_metrics(stage, [sorted(logs), shapes])
        means = dict(zip(numbers, average(self._comm, [*numbers.values()]), strict=True))
        return keras.tree.pack_sequence_as(logs, [means.get(i, x) for i, x in enumerate(leaves)])

    def _require_same_metrics(self, stage: Stage, metrics: object) -> None:
        if not all_at_stage(self._comm, stage, metrics):
            raise BadInput(
                "the ranks have different metrics, which cannot be combined. Compile the model "
                "with the same metrics on every rank, and give each rank at least one batch"
            )


def as_array(tensor: object) -> Array:
    return np.array(keras.ops.convert_to_numpy(tensor), order="C")


def _is_number(value: object) -> bool:
    if not hasattr(value, "dtype"):
        return isinstance(value, int | float)
    return any(kind in str(value.dtype) for kind in ("float", "int"))


def _assign(variables: Variables, arrays: list[Array]) -> None:
    for variable, values in zip(variables, arrays, strict=True):
        variable.assign(values)


def _pool_state(comm: Communicator, variables: Variables, own: list[Array]) -> list[Array]:
    """Return the metrics' state over all ranks' samples, by each variable's own `aggregation`."""
    weights = {"sum": 1, "mean": 1 / comm.size, "only_first_replica": comm.rank == 0}
    terms = [
        values.astype(np.float64).ravel() * weights.get(variable.aggregation, 0)
        for variable, values in zip(variables, own, strict=True)
    ]
    sums = comm.allreduce(np.concatenate([np.empty(0), *terms]))
    totals = np.split(sums, np.cumsum([values.size for values in own], dtype=int))
    return [
        total.reshape(state.shape).astype(state.dtype) if variable.aggregation in weights else state
        for variable, state, total in zip(variables, own, totals, strict=False)
    ]


def _average_statistics(comm: Communicator, weights: Variables) -> None:
    """Average the weights that differ between ranks. The mean of equal ones could round.

    Those that are not floats, such as counters, become the first rank's.
    """
    checksums = np.array([zlib.crc32(as_array(weight).tobytes()) for weight in weights], np.int64)
    differs = comm.allreduce(checksums.copy(), "min") != comm.allreduce(checksums, "max")
    differing = [weight for weight, flag in zip(weights, differs, strict=True) if flag]
    floats = [weight for weight in differing if keras.backend.is_float_dtype(weight.dtype)]
    _assign(floats, average(comm, [*map(as_array, floats)]))
    for weight in differing:
        if not keras.backend.is_float_dtype(weight.dtype):
            weight.assign(comm.broadcast(as_array(weight)))
