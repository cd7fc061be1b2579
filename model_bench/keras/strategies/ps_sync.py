"""Parameter servers that wait for every worker's gradient, and apply their sum."""

from allreduce_bench.cases.dtypes import Array
from model_bench.keras.strategies.parameter_servers import ParameterServers


class SyncParameterServers(ParameterServers):
    sums_gradients = True
    _pushes = 0

    def on_push(self, worker: int, gradient: Array, lag: int) -> None:
        if self._pushes == 0:
            self._total = gradient.copy()
        else:
            self._total += gradient
        self._pushes = (self._pushes + 1) % self.workers
        if self._pushes == 0:
            self.update(self._total)
            self.reply(range(self.workers))
