"""The `allreduce` strategy: DistributedDataParallel."""

from dataclasses import replace
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import MIB
from model_bench.settings import Settings
from model_bench.torch.synchronous import Synchronous
from model_bench.trainer import Transfer

_USUAL_BUCKET_BYTES, _USUAL_FIRST_BUCKET_BYTES = 25 * MIB, MIB


class Ddp(Synchronous):
    _last_gradient_at: SupportsFloat | None = None

    def distribute(self) -> Any:
        settings, order = self.settings, self.rehearsal.gradient_order
        self._sizes = [
            self.trainable[name].numel() for name in dict.fromkeys([*order, *self.trainable])
        ]
        self._limit = (
            sum(self._sizes) * self.dtype.itemsize if settings.fuse else settings.fusion_size
        )
        fusion = (
            Fusion("all")
            if settings.fuse
            else Fusion("buckets", self._limit or _USUAL_BUCKET_BYTES)
        )
        self.configuration = replace(self.configuration, fusion=str(fusion))
        for module in self.model.modules():
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
                module.sparse = False  # as in Keras, so that every gradient has a size
        ddp = DistributedDataParallel(
            super().distribute(),
            process_group=self.group,
            init_sync=False,  # the broadcast is ours, to time and to check
            bucket_cap_mb=self._limit and self._limit / MIB,
            find_unused_parameters=any(self.world.allgather(len(order) < len(self.trainable))),
            gradient_as_bucket_view=True,
        )
        if settings.fp16_allreduce:
            ddp.register_comm_hook(self.group, fp16_compress_hook)
            self.configuration = replace(
                self.configuration, compression="fp16", gradient_itemsize=2
            )
        self.model.get_parameter(order[-1]).register_post_accumulate_grad_hook(self._note_the_time)
        return ddp

    def _note_the_time(self, _: object) -> None:
        self._last_gradient_at = self.device.now()

    def computed_at(self) -> SupportsFloat:
        """The backward pass itself ends only once every rank's buckets have arrived."""
        found, self._last_gradient_at = self._last_gradient_at, None
        return found or self.device.now()

    def transfers(self, settings: Settings, group: Any) -> list[Transfer]:
        buckets = [
            torch.zeros(count, dtype=self.dtype, device=self.device.place)
            for count in self._bucket_counts()
        ]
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

        return [Transfer("reduce", sum(self._sizes) * dtype.itemsize, run)]

    def _bucket_counts(self) -> list[int]:
        """As DDP fills them: each is closed by the gradient that takes it to its limit."""
        counts, limit = [0], self._limit or _USUAL_FIRST_BUCKET_BYTES
        for size in self._sizes:
            if counts[-1] * self.dtype.itemsize >= limit:
                counts.append(0)
                limit = self._limit or _USUAL_BUCKET_BYTES
            counts[-1] += size
        return counts
