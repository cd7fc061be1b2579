"""The `allreduce` strategy: DistributedDataParallel."""

from dataclasses import replace
from typing import SupportsFloat

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import MIB
from model_bench.settings import Settings
from model_bench.torch.dry_run import call_after_gradient
from model_bench.torch.synchronous import Synchronous
from model_bench.trainer import StandaloneTransfer

_DEFAULT_BUCKET_BYTES, _DEFAULT_FIRST_BUCKET_BYTES = 25 * MIB, MIB


class Ddp(Synchronous):
    _last_gradient_at: SupportsFloat | None = None

    def distribute(self) -> nn.Module:
        settings, order = self.settings, self.dry_run.gradient_order
        names = dict.fromkeys([*order, *self.trainable])
        self._counts = [self.trainable[name].numel() for name in names]
        total_bytes = sum(self._counts) * self.dtype.itemsize
        self._bucket_bytes = total_bytes if settings.fuse else settings.fusion_size
        buckets = Fusion("buckets", self._bucket_bytes or _DEFAULT_BUCKET_BYTES)
        fusion = Fusion("all") if settings.fuse else buckets
        self.configuration = replace(self.configuration, fusion=str(fusion))
        for module in self.model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # as in Keras, so that every gradient has a fixed size
        ddp = DistributedDataParallel(
            super().distribute(),
            process_group=self.group,
            init_sync=False,  # `broadcast_state` does this, timed and checked.
            bucket_cap_mb=self._bucket_bytes and self._bucket_bytes / MIB,
            find_unused_parameters=any(self.world.allgather(len(order) < len(self.trainable))),
            gradient_as_bucket_view=True,
        )
        if settings.fp16_allreduce:
            ddp.register_comm_hook(self.group, fp16_compress_hook)
            self.configuration = replace(
                self.configuration, compression="fp16", gradient_itemsize=2
            )
        call_after_gradient(self.model.get_parameter(order[-1]), self._record_last_gradient)
        return ddp

    def _record_last_gradient(self) -> None:
        self._last_gradient_at = self.device.now()

    def computed_at(self) -> SupportsFloat:
        """Return when the last gradient appeared, as backward() also waits for other ranks."""
        found, self._last_gradient_at = self._last_gradient_at, None
        return found or self.device.now()

    def transfers(self, settings: Settings, group: dist.ProcessGroup) -> list[StandaloneTransfer]:
        device = self.device.torch_device
        buckets = [torch.zeros(n, dtype=self.dtype, device=device) for n in self._bucket_counts()]
        dtype = torch.float16 if settings.fp16_allreduce else self.dtype

        def run() -> None:
            sent = []
            for bucket in buckets:
                values = bucket.to(dtype)
                sent.append((bucket, values, dist.all_reduce(values, group=group, async_op=True)))
            for bucket, values, work in sent:
                work.wait()
                if values is not bucket:
                    bucket.copy_(values)
            self.device.wait()

        return [StandaloneTransfer("reduce", sum(self._counts) * dtype.itemsize, run)]

    def _bucket_counts(self) -> list[int]:
        """Return the elements of DDP's buckets. Each ends with the gradient that fills it."""
        counts, limit = [0], self._bucket_bytes or _DEFAULT_FIRST_BUCKET_BYTES
        for size in self._counts:
            if counts[-1] * self.dtype.itemsize >= limit:
                counts.append(0)
                limit = self._bucket_bytes or _DEFAULT_BUCKET_BYTES
            counts[-1] += size
        return counts
