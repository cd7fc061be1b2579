"""The flags of the default command, which `tune` also gives to its ranks."""

import argparse
import json
from pathlib import Path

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
from allreduce_bench.errors import Default


def benchmark_parser() -> Parser:
    others = "".join(f"\n  {name:17}{entry.summary}" for name, entry in COMMANDS.items())
    parser = Parser(
        "allreduce-bench",
        "Time collectives, such as all-reduce, and check their results. The equivalent data rate "
        "that is reported is 4(np-1)*size/time, where np is the number of ranks.",
        f"other commands, each with its own --help:{others}",
        examples=[
            "-np 2 --sizes 4:16M --csv sweep.csv --plot sweep.png",
            "--hostfile hosts --model ResNet50 --fuse --backend mpi,cpu --repeats 7",
        ],
    )
    _add_workload_options(parser)
    add = parser.group("how to measure it").add
    add(
        "--backend --method LIST",
        f"the libraries to measure: {', '.join(registry.BACKENDS)}, torch, or your own "
        "module:Class (default: mpi and cpu, plus nccl and horovod if they can run; under "
        "torchrun, torch-gloo, plus torch-nccl on GPUs)",
    )
    add("--steps N", "timed steps (default: until the median is steady)", type=whole_number(1))
    add("--warmup-steps N", "untimed steps (default: 2 or more, for 10 ms)", type=whole_number(0))
    add(
        "--overlap", "compute between each call's start and its wait, and report how much is hidden"
    )
    add(
        "--compute LIST",
        "the kind of that compute: cache (the default), memory, or idle, which only sleeps",
    )
    add("--graph", "capture each step's calls in a CUDA graph, and time its launch (nccl only)")
    add("--register KIND", "register the buffers with NCCL: local or symmetric (nccl only)")
    add("--verbose", "print the time of every step")
    add(
        "--min-busbw GB/S",
        "exit with 1 unless every backend reaches this bus bandwidth at its best size",
        type=positive_number,
    )
    _add_nccl_tests_options(parser)
    add_launch_options(parser)
    add_output_options(parser)
    return parser


def tune_probe_parser() -> Parser:
    parser = benchmark_parser()
    parser.add_argument("--to-beat", type=json.loads, default=[])
    return parser


def tune_check_parser() -> Parser:
    parser = benchmark_parser()
    parser.add_argument("--builtin-ops-only", action="store_true")
    return parser


def _add_workload_options(parser: Parser) -> None:
    group = parser.group("what to measure (a LIST is comma-separated)")
    add, fusion = group.add, group.exclusive()
    add(
        "--collective LIST",
        f"{', '.join(COLLECTIVES)} (default: allreduce)",
        default=Default("allreduce"),
    )
    uneven = group.exclusive()
    uneven.add(
        "--skew X",
        "an alltoallv in which rank 0 receives X times what each other rank does",
        type=positive_number,
    )
    uneven.add(
        "--traffic FILE",
        "an alltoallv by this matrix: a line for each rank, with the bytes that it sends to each",
        type=Path,
    )
    add(
        "--sizes LIST",
        "sizes in bytes, such as 1K,1.5M, or a range FIRST:LAST[:STEP], such as 4:64M:x4 or "
        f"1M:8M:+1M (default: {DEFAULT_SIZES}, doubling; on GPUs, up to 8G or what fits)",
    )
    models = f"{', '.join(MODELS)}, {CHECKPOINT}, or {HUGGING_FACE}"
    add("--model MODEL", f"instead of --sizes, use the gradients of {models}")
    add("--max-count N", "use only the model's first N tensors", type=whole_number(0))
    fusion.add("--fuse", "pack all of the model's tensors into one buffer")
    fusion.add("--fusion-size SIZE", "pack the tensors into buckets of up to this size")
    fusion.add("--num-packs N", "pack the tensors into N equal buffers", type=whole_number(1))
    fusion.add("--fuse-small SIZE", "pack only the tensors of up to this size, into one buffer")
    add("--dtype LIST", f"{', '.join(DTYPES)} (default: float32)", default=Default("float32"))
    add("--op LIST", f"the reduction: {', '.join(OPS)} (default: sum)", default=Default("sum"))
    add("--in-place", "use one buffer for both input and output")
    add(
        "--algorithm LIST",
        f"the cpu backend's all-reduce: {', '.join(ALGORITHMS)}, or a choice by size, such as "
        "tree:32K/ring",
    )
    add(
        "--buffers KIND",
        "the cpu backend's buffers: private (ordinary arrays, the default) or resident (in "
        "shared memory, from Communicator.empty)",
    )
    add(
        "--timing KIND",
        "isolated (one call after a barrier, the default) or pipelined (calls back to back)",
        default=Default("isolated"),
    )
    add("--rotate", "give each call a different buffer, so that its data is not in the cache")
    add(
        "--split RULE",
        "split the ranks into groups that run at the same time: hosts (one group per host), rails "
        '(one per local rank), or arithmetic on the rank, such as "MOD 8" or "DIV 8"',
    )


def _add_nccl_tests_options(parser: Parser) -> None:
    add = parser.group(
        "flags of nccl-tests. With -b, -e or -g, its timing, rotation and both placements are used"
    ).add
    add("-b --minbytes SIZE", "the first size")
    add("-e --maxbytes SIZE", "the last size")
    add("-f --stepfactor FACTOR", "multiply each size by this to get the next (default: 2)")
    add("-i --stepbytes SIZE", "add this to each size to get the next")
    gpus = "start N times -np ranks, one per GPU"
    add("-g --ngpus N", gpus, dest="gpus", type=whole_number(1, 1024))
    add(
        "-n --iters N",
        "the calls in a step, or with -z 1 the steps; needs -b, -e or -g",
        type=whole_number(1),
    )
    add("-w --warmup_iters N", "untimed calls, rounded up to steps", type=whole_number(0))
    add("-d --datatype NAME", "the same as --dtype; also takes half, float, double and all")
    add("-o NAME", "the same as --op; also takes all", dest="redop")
    add("-c --check N", "ignored, as every step is always checked", type=whole_number(0))
    add("-z --blocking 0|1", "0 is --timing pipelined, and 1 is isolated", type=whole_number(0))
    add("-G --cudagraph N", "--graph, launched N times in a step", type=whole_number(0, 100_000))
    add("-R --local_register 0|1|2", "1 is --register local, 2 symmetric", type=whole_number(0, 2))
    add("-T SECONDS", "the same as --timeout", dest="test_timeout", type=_parse_timeout)
    for fixed in FIXED_FLAGS:
        add(f"{fixed.flags} VALUE", argparse.SUPPRESS)


def _parse_timeout(text: str) -> float | None:
    return None if text == "0" else positive_number(text)
