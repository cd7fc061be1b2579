"""The flags that say what to measure."""

from argparse import Namespace
from collections.abc import Callable

from allreduce_bench.cases.algorithms import ALGORITHMS, AUTO, parse_algorithms
from allreduce_bench.cases.case import SWEEP, Case
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import DTYPES, OPS, choose_dtype
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.hugging_face import is_on_the_hub
from allreduce_bench.cases.models import (
    CHECKPOINT,
    HUGGING_FACE,
    MODELS,
    model_tensors,
    needs_transformers,
)
from allreduce_bench.cases.sizes import DEFAULT_SIZES, parse_sizes
from allreduce_bench.cases.workload import Workload
from allreduce_bench.cli.options import Parser, whole_number
from allreduce_bench.defaults import Default
from allreduce_bench.errors import BadInput, choose, choose_many
from allreduce_bench.frameworks.transformers import (
    gradient_tensors,
    read_config,
    transformers_missing,
)
from allreduce_bench.units import parse_bytes


def add_workload_options(parser: Parser) -> None:
    group = parser.add_argument_group("what to measure (a LIST is comma-separated)")
    add = group.add_argument
    add("--collective", default="allreduce", metavar="LIST", help=", ".join(COLLECTIVES))
    add("--sizes", metavar="LIST", help=f"{DEFAULT_SIZES} (the default), 4:64M:x4, 1K,1.5M")
    add("--model", help=f"gradients of {', '.join(MODELS)}, {CHECKPOINT}, or {HUGGING_FACE}")
    add("--max-count", type=whole_number(0), metavar="N", help="only the first N tensors")
    pack = group.add_mutually_exclusive_group().add_argument
    pack("--fuse", action="store_true", help="the model's tensors as one buffer")
    pack("--fusion-size", metavar="SIZE", help="in buckets of up to this size")
    pack("--num-packs", type=whole_number(1), metavar="N", help="in N equal buffers")
    pack("--fuse-small", metavar="SIZE", help="tensors up to this size in one buffer, others alone")
    add("--dtype", default=Default("float32"), metavar="LIST", help=", ".join(DTYPES))
    add("--op", default=Default("sum"), metavar="LIST", help=", ".join(OPS))
    add("--in-place", action="store_true", help="one buffer for input and output")
    add("--algorithm", metavar="LIST", help=f"for cpu: {', '.join(ALGORITHMS)}, or tree:32K/ring")
    add("--buffers", metavar="KIND", help="for cpu: private (the default), or resident")
    add(
        "--timing",
        default=Default("isolated"),
        metavar="KIND",
        help="isolated (the default) or pipelined",
    )
    add("--rotate", action="store_true", help="walk through buffers that no cache can hold")
    add("--split", metavar="HOW", help='groups that run at once: hosts, rails, "MOD 8", "DIV 8"')


def tensors_of(model: str, say: Callable[[str], None]) -> tuple[str, list[int]]:
    """`say` is told which files of a checkpoint were read, and what was left out."""
    return gradient_tensors(model) if needs_transformers(model) else model_tensors(model, say)


def check_model(model: str) -> None:
    """As far as can be done without loading PyTorch."""
    if not needs_transformers(model):
        model_tensors(model)
    elif problem := transformers_missing():
        if not is_on_the_hub(model):
            read_config(model)  # installing would not fix a wrong path
        raise BadInput(problem)


def workload_from(
    args: Namespace, find_tensors: Callable[[str], tuple[str, list[int]]]
) -> Workload:
    name, sizes, fusion = SWEEP, [], _fusion(args)
    if args.sizes is not None:
        sizes = parse_sizes(args.sizes)
    tensors: list[int] = []
    if args.model is not None:
        if sizes:
            raise BadInput("--model takes the place of --sizes, -b, -e and -f. Give only one")
        name, tensors = find_tensors(args.model)
        tensors = tensors[: args.max_count or None]  # 0 is no limit, as in KungFu
    elif fusion != Fusion() or args.max_count:
        raise BadInput("fusion and --max-count apply to a model's tensors. Add --model")
    elif not sizes:
        sizes = parse_sizes(DEFAULT_SIZES)
    base = Case(
        in_place=args.in_place,
        timing=choose("timing", args.timing, ("isolated", "pipelined")),
        workload=name,
        tensors=len(tensors) or 1,
        fusion=fusion,
        rotates=args.rotate,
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
    )


def _fusion(args: Namespace) -> Fusion:
    if args.fusion_size is not None:
        return Fusion("buckets", parse_bytes(args.fusion_size))
    if args.fuse_small is not None:
        return Fusion("small", parse_bytes(args.fuse_small))
    if args.num_packs:
        return Fusion("packs", args.num_packs)
    return Fusion("all" if args.fuse else "none")
