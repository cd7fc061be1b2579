"""Changes to model_bench that a shared launch makes for one of its runs."""

import threading
from unittest import mock

SENT = threading.Event()


def no_broadcast():
    return mock.patch("model_bench.keras.strategies.base.Strategy.synchronise")


def no_sum():
    return mock.patch("model_bench.keras.exchange.host.HostExchange.sum", lambda _, packed: packed)


def noting_sends():
    from model_bench.keras.exchange import overlapped

    run_on = overlapped.run_on
    return mock.patch.object(overlapped, "run_on", lambda *given: (SENT.set(), run_on(*given)))
