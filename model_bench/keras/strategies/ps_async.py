"""Parameter servers that apply each gradient whole as it arrives."""

import statistics

from allreduce_bench.cases.dtypes import Array
from model_bench.keras.strategies.parameter_servers import ParameterServers


class AsyncParameterServers(ParameterServers):
    def finish(self) -> None:
        self._lags: list[int] = []
        super().finish()

    def on_push(self, worker: int, gradient: Array, lag: int) -> None:
        self._lags.append(lag)
        self.update(gradient)
        self.reply([worker])

    def staleness(self) -> float | None:
        lags = [lag for server in self.world.allgather(self._lags) for lag in server]
        return statistics.fmean(lags) if lags else None
