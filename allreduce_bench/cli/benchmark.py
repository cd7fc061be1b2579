"""The flags of the default command, which `tune` also gives to its ranks."""

import argparse
import json

from allreduce_bench.backends import registry
from allreduce_bench.cases.algorithms import ALGORITHMS
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import DTYPES, OPS
from allreduce_bench.cases.models import CHECKPOINT, HUGGING_FACE, MODELS
from allreduce_bench.cases.sizes import DEFAULT_SIZES
from allreduce_bench.cli.main import COMMANDS
from allreduce_bench.cli.options import (
    Parser,
    add_launch_options,
    add_output_options,
    positive_number,
    whole_number,
)
from allreduce_bench.commands.nccl_tests import FIXED_FLAGS
from allreduce_bench.defaults import Default


def benchmark() -> Parser:
    others = "".join(f"\n  {name:17}{entry.summary}" for name, entry in COMMANDS.items())
    parser = Parser(
        "allreduce-bench",
        "Measure and check collectives. The equivalent data rate is 4(np-1)*size/time.",
        f"other commands, each with its own --help:{others}",
        examples=[
            "-np 2 --sizes 4:16M --csv sweep.csv --plot sweep.png",
            "--hostfile hosts --model ResNet50 --fuse --backend mpi,cpu --repeats 7",
        ],
    )
    _add_workload_options(parser)
    add = parser.add_argument_group("how to measure it").add_argument
    add(
        "--backend",
        "--method",
        metavar="LIST",
        help=f"{', '.join(registry.BACKENDS)}, torch, or module:Class (default: mpi,cpu, "
        "and nccl and horovod where they can run; under torchrun, torch's two)",
    )
    add("--steps", type=whole_number(1), metavar="N", help="default: until the median is steady")
    add("--warmup-steps", type=whole_number(0), metavar="N", help="default: 10 ms, 2 or more")
    add("--verbose", action="store_true", help="print every step")
    add(
        "--min-busbw",
        type=positive_number,
        metavar="GB/S",
        help="exit 1 unless each backend's best size reaches this bus bandwidth",
    )
    _add_nccl_tests_options(parser)
    add_launch_options(parser)
    add_output_options(parser)
    return parser


def tune_probe() -> Parser:
    parser = benchmark()
    parser.add_argument("--to-beat", type=json.loads, default=[])
    return parser


def tune_check() -> Parser:
    parser = benchmark()
    parser.add_argument("--builtin-ops-only", action="store_true")
    return parser


def _add_workload_options(parser: Parser) -> None:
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


def _add_nccl_tests_options(parser: Parser) -> None:
    add = parser.add_argument_group("as in nccl-tests").add_argument
    add("-b", "--minbytes", metavar="SIZE", help="first size")
    add("-e", "--maxbytes", metavar="SIZE", help="last size")
    add("-f", "--stepfactor", metavar="FACTOR", help="from one size to the next (default: 2)")
    add("-i", "--stepbytes", metavar="SIZE", help="add this instead")
    add(
        "-g",
        "--ngpus",
        dest="gpus",
        type=whole_number(1, 1024),
        metavar="N",
        help="ranks, one per GPU, for each of -np",
    )
    add("-n", "--iters", type=whole_number(1), metavar="N", help="--steps, beside -b, -e or -g")
    add("-w", "--warmup_iters", type=whole_number(0), metavar="N", help="--warmup-steps")
    add("-d", "--datatype", metavar="NAME", help="--dtype; also half, float, double and all")
    add("-o", dest="redop", metavar="NAME", help="--op; also all")
    add("-c", "--check", type=whole_number(0), metavar="N", help="every step is checked anyway")
    add(
        "-z",
        "--blocking",
        type=whole_number(0),
        metavar="0|1",
        help="--timing pipelined or isolated",
    )
    add("-T", dest="test_timeout", metavar="SECONDS", type=_timeout, help="--timeout")
    for fixed in FIXED_FLAGS:
        add(*fixed.flags.split(), help=argparse.SUPPRESS)


def _timeout(text: str) -> float | None:
    return None if text == "0" else positive_number(text)
