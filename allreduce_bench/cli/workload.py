"""The flags that say what to measure, and the cases that they add up to."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from allreduce_bench.cases.algorithms import ALGORITHMS, AUTO, parse_algorithms
from allreduce_bench.cases.case import SWEEP, Case
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import DTYPES, OPS, dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.models import MODELS, model_tensors
from allreduce_bench.cases.sizes import DEFAULT_SIZES, parse_sizes
from allreduce_bench.cli.options import Parser, whole_number
from allreduce_bench.errors import BadInput, choose, choose_many
from allreduce_bench.units import parse_bytes


def add_workload_options(parser: Parser) -> None:
    group = parser.add_argument_group("what to measure (a LIST is comma-separated)")
    add = group.add_argument
    add("--collective", default="allreduce", metavar="LIST", help=", ".join(COLLECTIVES))
    add("--sizes", metavar="LIST", help=f"{DEFAULT_SIZES} (the default), 4:64M:x4, 1K,1.5M")
    add("-b", "--minbytes", metavar="SIZE", help="first size, as in nccl-tests")
    add("-e", "--maxbytes", metavar="SIZE", help="last size")
    add("-f", "--stepfactor", metavar="FACTOR", help="from one size to the next")
    add("--model", help=f"gradients of {', '.join(MODELS)}, or of a .safetensors file")
    add("--max-count", type=whole_number(0), metavar="N", help="only the first N tensors")
    pack = group.add_mutually_exclusive_group().add_argument
    pack("--fuse", action="store_true", help="the model's tensors as one buffer")
    pack("--fusion-size", metavar="SIZE", help="in buckets of up to this size")
    pack("--num-packs", type=whole_number(1), metavar="N", help="in N equal buffers")
    pack("--fuse-small", metavar="SIZE", help="tensors up to this size in one buffer, others alone")
    add("--dtype", default="float32", metavar="LIST", help=", ".join(DTYPES))
    add("--op", default="sum", metavar="LIST", help=", ".join(OPS))
    add("--in-place", action="store_true", help="one buffer for input and output")
    add("--algorithm", metavar="LIST", help=f"for cpu: {', '.join(ALGORITHMS)}, or tree:32K/ring")
    add("--buffers", metavar="KIND", help="for cpu: private (the default), or resident")
    add("--timing", default="isolated", metavar="KIND", help="isolated (the default) or pipelined")


class Workload:
    def __init__(self, args: Namespace) -> None:
        self.collectives = choose_many("collective", args.collective, COLLECTIVES)
        self.dtypes = choose_many("dtype", args.dtype, DTYPES)
        self.ops = choose_many("op", args.op, OPS)
        self.algorithms = parse_algorithms(AUTO if args.algorithm is None else args.algorithm)
        self._buffers = choose(
            "kind of buffers", args.buffers or "private", ("private", "resident")
        )
        self.fusion = _fusion(args)
        self.name, self.tensors, self._sizes = SWEEP, [], _sizes(args)
        if args.model is not None:
            if self._sizes:
                raise BadInput("--model takes the place of --sizes, -b, -e and -f. Give only one")
            self.name, tensors = model_tensors(args.model)
            self.tensors = tensors[: args.max_count or None]  # 0 is no limit, as in KungFu
        elif self.fusion != Fusion() or args.max_count:
            raise BadInput("fusion and --max-count apply to a model's tensors. Add --model")
        self._base = Case(
            in_place=args.in_place,
            timing=choose("timing", args.timing, ("isolated", "pipelined")),
            workload=self.name,
            tensors=len(self.tensors) or 1,
            fusion=self.fusion,
        )

    def cases(self, backend: str, ranks: int) -> list[Case]:
        # Sizes that round to the same count, and ops that a collective ignores, run once.
        unique = {
            (replace(case, asked_bytes=None) if case.counts else case): case
            for case in self._all_cases(backend, ranks)
        }
        return list(unique.values())

    def _all_cases(self, backend: str, ranks: int) -> Iterator[Case]:
        base = replace(self._base, buffers=self._buffers) if backend == "cpu" else self._base
        algorithms = self.algorithms if backend == "cpu" else [AUTO]
        for name, dtype, op, algorithm in product(
            self.collectives, self.dtypes, self.ops, algorithms
        ):
            collective, itemsize = COLLECTIVES[name], dtype_named(dtype).itemsize
            case = replace(
                base,
                collective=collective,
                dtype=dtype_named(dtype),
                op=op if collective.reduces else "sum",
                algorithm=algorithm,
            )
            if self.tensors:
                yield case.sized(
                    [n * itemsize for n in self.fusion.apply(self.tensors, itemsize)], ranks
                )
            else:
                yield from (
                    case.sized([size], ranks) for size in self._sizes or parse_sizes(DEFAULT_SIZES)
                )


def _sizes(args: Namespace) -> list[int]:
    if (args.minbytes, args.maxbytes, args.stepfactor) == (None, None, None):
        return [] if args.sizes is None else parse_sizes(args.sizes)
    if args.sizes is not None:
        raise BadInput("--sizes and -b, -e, -f say the same thing. Give only one")
    first, last = DEFAULT_SIZES.split(":")
    return parse_sizes(f"{args.minbytes or first}:{args.maxbytes or last}:x{args.stepfactor or 2}")


def _fusion(args: Namespace) -> Fusion:
    if args.fusion_size is not None:
        return Fusion("buckets", parse_bytes(args.fusion_size))
    if args.fuse_small is not None:
        return Fusion("small", parse_bytes(args.fuse_small))
    if args.num_packs:
        return Fusion("packs", args.num_packs)
    return Fusion("all" if args.fuse else "none")
