"""Making the ranks agree on an epoch's metrics and statistics, before any callback sees them."""

import zlib
from typing import Any

import keras
import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.keras_gradients import average
from allreduce_bench.comm.keras_stages import Stage, meet
from allreduce_bench.errors import BadInput

Logs = dict[str, Any]


class SharedLogs:
    """Stands in for two methods of a model, for the length of one `fit`.

    Keras calls callbacks in their order, so ours may come after one that has already decided to
    stop. But it makes the logs of training and of validation in one method, before any is called.
    """

    def __init__(self, model: Any, comm: Communicator) -> None:
        left_over = getattr(model.evaluate, "__self__", None)
        if isinstance(left_over, SharedLogs):  # by a `fit` that raised
            left_over.remove()
        self._model, self._comm = model, comm
        self._own_evaluate, self._own_logs = model.evaluate, model._get_metrics_result_or_logs
        self._depth = 0  # of calls to `evaluate`
        self._expected: dict[int, Stage] = {}  # by depth
        ours = {"evaluate": self._evaluate, "_get_metrics_result_or_logs": self._logs}
        self._replaced = {name: vars(model).get(name) for name in ours}
        vars(model).update(ours)

    def remove(self) -> None:
        for name, method in self._replaced.items():
            del vars(self._model)[name]
            if method:
                vars(self._model)[name] = method

    def expect(self, stage: Stage) -> None:
        """Share the next logs, but not those of an `evaluate` that some callback runs meanwhile."""
        self._expected[self._depth] = stage

    def _evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        self._depth += 1
        try:
            return self._own_evaluate(*arguments, **keywords)
        finally:
            self._expected.pop(self._depth, None)
            self._depth -= 1

    def _logs(self, last_step: Logs) -> Any:
        stage = self._expected.pop(self._depth, None)
        if not (stage and meet(self._comm, stage)):
            return self._own_logs(last_step)
        if stage is Stage.LAST_BATCH_END:
            _share_statistics(self._comm, self._model.non_trainable_weights)
        variables = self._model.metrics_variables
        own = [*map(as_array, variables)]
        self._require_alike(stage, [values.shape for values in own])
        _assign(variables, _pooled(self._comm, variables, own))
        try:
            return self._means(stage, self._own_logs(last_step))
        finally:
            _assign(variables, own)  # a metric that is never reset must not count others twice

    def _means(self, stage: Stage, logs: Logs) -> Logs:
        """A `train_step` of the user's may return values that come from no metric."""
        leaves = keras.tree.flatten(logs)
        numbers = {
            place: as_array(leaf).astype(np.float64)
            for place, leaf in enumerate(leaves)
            if _is_numeric(leaf)
        }
        self._require_alike(stage, [sorted(logs), [(at, a.shape) for at, a in numbers.items()]])
        means = dict(zip(numbers, average(self._comm, [*numbers.values()]), strict=True))
        shared: Logs = keras.tree.pack_sequence_as(
            logs, [means.get(place, leaf) for place, leaf in enumerate(leaves)]
        )
        return shared

    def _require_alike(self, stage: Stage, metrics: object) -> None:
        if not meet(self._comm, stage, metrics):
            raise BadInput(
                "the ranks have different metrics, which cannot be combined. Compile the model "
                "with the same metrics on every rank, and give each rank at least one batch"
            )


def as_array(tensor: Any) -> Array:
    return np.array(keras.ops.convert_to_numpy(tensor), order="C")


def _is_numeric(value: Any) -> bool:
    if not hasattr(value, "dtype"):
        return isinstance(value, int | float)
    return any(kind in str(value.dtype) for kind in ("float", "int"))


def _assign(variables: list[Any], arrays: list[Array]) -> None:
    for variable, values in zip(variables, arrays, strict=True):
        variable.assign(values)


def _pooled(comm: Communicator, variables: list[Any], own: list[Array]) -> list[Array]:
    """Return the metrics' state over all ranks' samples, by each variable's own `aggregation`."""
    weights = {"sum": 1, "mean": 1 / comm.size, "only_first_replica": comm.rank == 0}
    terms = [
        values.astype(np.float64).ravel() * weights.get(variable.aggregation, 0)
        for variable, values in zip(variables, own, strict=True)
    ]
    sums = comm.allreduce(np.concatenate([np.empty(0), *terms]))
    totals = np.split(sums, np.cumsum([values.size for values in own], dtype=int))
    return [
        total.reshape(values.shape).astype(values.dtype)
        if variable.aggregation in weights
        else values
        for variable, values, total in zip(variables, own, totals, strict=False)
    ]


def _share_statistics(comm: Communicator, weights: list[Any]) -> None:
    """Average the weights that differ. The mean of a frozen layer's equal ones could round.

    Those that are not floats, such as counters, become the first rank's.
    """
    checksums = np.array([zlib.crc32(as_array(weight).tobytes()) for weight in weights], np.int64)
    differs = comm.allreduce(checksums.copy(), "min") != comm.allreduce(checksums, "max")
    differing = [weight for weight, is_so in zip(weights, differs, strict=True) if is_so]
    floats = [weight for weight in differing if keras.backend.is_float_dtype(weight.dtype)]
    _assign(floats, average(comm, [*map(as_array, floats)]))
    for weight in differing:
        if not keras.backend.is_float_dtype(weight.dtype):
            weight.assign(comm.broadcast(as_array(weight)))
