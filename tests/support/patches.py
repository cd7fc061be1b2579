"""Changes to model_bench that a shared launch makes for one of its runs."""

import threading
from unittest import mock

SENT = threading.Event()


def no_broadcast():
    return mock.patch("model_bench.keras.strategies.base.Strategy.broadcast_state")


def zeros_for_sums():
    from model_bench.keras.exchange.host import HostExchange

    return mock.patch.object(HostExchange, "sum", lambda _, packed: [0 * part for part in packed])


def servers_get_zeros():
    from model_bench.keras.strategies.parameter_servers import ParameterServers

    update = ParameterServers.update
    return mock.patch.object(
        ParameterServers, "update", lambda self, total: update(self, 0 * total)
    )


def noting_sends():
    from model_bench.keras.exchange import host

    send = host.run_on_tensors
    return mock.patch.object(host, "run_on_tensors", lambda *given: (SENT.set(), send(*given)))


def no_torch_broadcast():
    return mock.patch("model_bench.torch.trainer.TorchTrainer.broadcast_state")


def ddp_sends_nothing():
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    return mock.patch("model_bench.torch.ddp.fp16_compress_hook", noop_hook)


def fsdp_reduces_to_zeros():
    return mock.patch(
        "model_bench.torch.fsdp._reduce_scatter", lambda shard, *_, **__: _zero(shard)
    )


def _zero(tensor):
    tensor.zero_()


def no_backoff():
    """The Hub's client would sleep for 23 seconds between its retries."""
    return mock.patch("time.sleep")
