"""Turning the flags that say what to measure into a `Workload`."""

from argparse import Namespace
from collections.abc import Callable

from allreduce_bench.cases.algorithms import AUTO, parse_algorithms
from allreduce_bench.cases.case import SWEEP, Case, Workload
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import OPS, choose_dtype
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.hugging_face import is_on_the_hub
from allreduce_bench.cases.models import model_tensors, needs_transformers
from allreduce_bench.cases.sizes import DEFAULT_SIZES, parse_sizes
from allreduce_bench.errors import BadInput, choose, choose_many
from allreduce_bench.frameworks.transformers import (
    gradient_tensors,
    read_config,
    transformers_missing,
)
from allreduce_bench.units import parse_bytes

_REGISTRATIONS = ("local", "symmetric")


def read_model_tensors(model: str, say: Callable[[str], None]) -> tuple[str, list[int]]:
    """Return a model's name, and the number of elements in each of its gradients.

    `say` is called with notes on which files of a checkpoint were read, and what was left out.
    """
    return gradient_tensors(model) if needs_transformers(model) else model_tensors(model, say)


def check_model(model: str) -> None:
    """Refuse a bad --model, as far as that can be checked without loading PyTorch."""
    if not needs_transformers(model):
        model_tensors(model)
    elif problem := transformers_missing():
        if not is_on_the_hub(model):
            read_config(model)  # Report a wrong path first, as installing would not fix it.
        raise BadInput(problem)


def make_workload(
    args: Namespace, find_tensors: Callable[[str], tuple[str, list[int]]]
) -> Workload:
    """Return the workload of the flags. `find_tensors` gives the name and tensors of --model."""
    name, sizes, fusion = SWEEP, [], _choose_fusion(args)
    if args.sizes is not None:
        sizes = parse_sizes(args.sizes)
    tensors: list[int] = []
    if args.model is not None:
        if sizes:
            raise BadInput("--model cannot be combined with --sizes, -b, -e or -f. Give only one")
        name, tensors = find_tensors(args.model)
        tensors = tensors[: args.max_count or None]  # 0 is no limit, as in KungFu
    elif fusion != Fusion() or args.max_count:
        raise BadInput("the fusion flags and --max-count apply to a model's tensors. Add --model")
    elif not sizes:
        sizes = parse_sizes(DEFAULT_SIZES)
    if args.graph_launches and args.rotate:
        raise BadInput("a graph's buffers are fixed, so they cannot leave the cache. Drop --rotate")
    base = Case(
        in_place=args.in_place,
        timing=choose("timing", args.timing, ("isolated", "pipelined")),
        workload=name,
        tensors=len(tensors) or 1,
        fusion=fusion,
        rotates=args.rotate,
        rotation_bytes=args.maxbytes and parse_bytes(args.maxbytes),
        pipelined_calls=args.pipelined_calls,
        graph_launches=args.graph_launches,
        register=args.register and choose("kind of registration", args.register, _REGISTRATIONS),
    )
    return Workload(
        base,
        sizes,
        tensors,
        collectives=choose_many("collective", args.collective, COLLECTIVES),
        dtypes=list(dict.fromkeys(map(choose_dtype, args.dtype.split(",")))),
        ops=choose_many("op", args.op, OPS),
        algorithms=parse_algorithms(AUTO if args.algorithm is None else args.algorithm),
        buffers=choose("kind of buffers", args.buffers or "private", ("private", "resident")),
        is_like_nccl_tests=args.is_pasted,
    )


def _choose_fusion(args: Namespace) -> Fusion:
    if args.fusion_size is not None:
        return Fusion("buckets", parse_bytes(args.fusion_size))
    if args.fuse_small is not None:
        return Fusion("small", parse_bytes(args.fuse_small))
    if args.num_packs:
        return Fusion("packs", args.num_packs)
    return Fusion("all" if args.fuse else "none")
