"""Turning the flags that say what to measure into a `Workload`."""

from argparse import Namespace
from collections.abc import Callable

from allreduce_bench.cases.algorithms import AUTO, parse_algorithms
from allreduce_bench.cases.case import COMPUTES, SWEEP, Case, Workload
from allreduce_bench.cases.collectives import ALLTOALLV, COLLECTIVES
from allreduce_bench.cases.dtypes import OPS, choose_dtype, dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.models import model_tensors, needs_transformers
from allreduce_bench.cases.sizes import DEFAULT_SIZES, parse_sizes
from allreduce_bench.cases.traffic import Skew, TrafficMatrix
from allreduce_bench.errors import BadInput, Default, choose, choose_many
from allreduce_bench.frameworks.transformers import (
    gradient_tensors,
    require_transformers_for,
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
    if needs_transformers(model):
        require_transformers_for(model)
    else:
        model_tensors(model)


def make_workload(
    args: Namespace,
    find_tensors: Callable[[str], tuple[str, list[int]]],
    matrix: TrafficMatrix | None = None,
) -> Workload:
    """Return the workload of the flags.

    `find_tensors` gives the name and tensors of --model. `matrix` is that of --traffic, once read.
    """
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
        sizes = [matrix.size_bytes] if matrix else parse_sizes(DEFAULT_SIZES)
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
        traffic=matrix or Skew(args.skew or 1.0),
    )
    return Workload(
        base,
        sizes,
        tensors,
        collectives=_choose_collectives(args),
        dtypes=_choose_dtypes(args, matrix if args.sizes is None else None),
        computes=_choose_computes(args, base),
        ops=choose_many("op", args.op, OPS),
        algorithms=parse_algorithms(AUTO if args.algorithm is None else args.algorithm),
        buffers=choose("kind of buffers", args.buffers or "private", ("private", "resident")),
        is_like_nccl_tests=args.is_pasted,
    )


def _choose_collectives(args: Namespace) -> list[str]:
    names = choose_many("collective", args.collective, COLLECTIVES)
    if (args.skew or args.traffic) and ALLTOALLV.name not in names:
        if not isinstance(args.collective, Default):
            raise BadInput("--skew and --traffic are for alltoallv. Add it to --collective")
        return [ALLTOALLV.name]
    return names


def _choose_dtypes(args: Namespace, matrix: TrafficMatrix | None) -> list[str]:
    """Return the dtypes. If a matrix's bytes are no whole float32s, the default is bytes."""
    names = list(dict.fromkeys(map(choose_dtype, args.dtype.split(","))))
    for name in names:
        if matrix and (matrix.entries % dtype_named(name).itemsize).any():
            if isinstance(args.dtype, Default):
                return ["uint8"]
            raise BadInput(
                f"some counts in {args.traffic} are not multiples of the size of {name}. "
                "Drop --dtype"
            )
    return names


def _choose_computes(args: Namespace, base: Case) -> list[str | None]:
    if not (args.overlap or args.compute):
        return [None]
    if base.timing == "pipelined" or base.rotates or base.graph_launches or args.is_pasted:
        raise BadInput(
            "--overlap times one call at a time, on fixed buffers. Drop --timing pipelined, "
            "--rotate and --graph, and give --sizes in place of nccl-tests' flags"
        )
    return [*choose_many("kind of compute", args.compute or COMPUTES[0], COMPUTES)]


def _choose_fusion(args: Namespace) -> Fusion:
    if args.fusion_size is not None:
        return Fusion("buckets", parse_bytes(args.fusion_size))
    if args.fuse_small is not None:
        return Fusion("small", parse_bytes(args.fuse_small))
    if args.num_packs:
        return Fusion("packs", args.num_packs)
    return Fusion("all" if args.fuse else "none")
