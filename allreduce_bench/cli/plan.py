"""The flags of `plan`."""

from pathlib import Path

from allreduce_bench.cases.dtypes import choose_dtype
from allreduce_bench.cli.options import (
    Parser,
    add_device_memory_option,
    add_launch_options,
    add_output_options,
    as_flag_type,
    positive_number,
    whole_number,
)
from allreduce_bench.errors import choose
from allreduce_bench.plan.layout import DIMENSIONS, MAX_RANKS, parse_layout
from allreduce_bench.plan.stage import DTYPE_BYTES


def plan_parser() -> Parser:
    parser = Parser(
        "allreduce-bench plan",
        "Derive the collectives of a training step from a model's config and a parallel layout, "
        "and measure them on your hosts. Without --layout, rank all layouts that fit.",
        examples=[
            "--model config.json --layout tp=8,fsdp=8 --sequence-length 8192 --dry-run",
            "--model config.json --hostfile hosts --tflops 400 --plot layouts.png",
        ],
        required="--model CONFIG",
    )
    training, count = parser.group("the training"), whole_number(1, 1 << 24)
    add, batches = training.add, training.exclusive()
    add("--model CONFIG", "a Hugging Face name, its folder or its config.json", required=True)
    add(
        "--layout NAME=N,...",
        f"sizes of {', '.join(DIMENSIONS)}, such as tp=8,fsdp=4 (default: compare all layouts)",
        type=as_flag_type(parse_layout),
    )
    add(
        "--batch-size B",
        "the sequences in a replica's micro-batch (default: 1)",
        type=count,
        default=1,
    )
    add(
        "--sequence-length S",
        "the tokens in a sequence (default: 4096, or the model's limit)",
        type=count,
    )
    batches.add(
        "--micro-batches M",
        "a replica's micro-batches in a step (default: 1, or 4 for each stage of pp)",
        type=count,
    )
    batches.add(
        "--global-batch-size N", "the sequences in a step, on all replicas together", type=count
    )
    add(
        "--dtype NAME",
        "the type to compute in (default: bfloat16). Gradients are reduced in float32",
        type=as_flag_type(lambda text: choose("dtype", choose_dtype(text), DTYPE_BYTES)),
        default="bfloat16",
    )
    add("--activation-checkpointing", "each layer is computed again in the backward pass")
    add(
        "--skew X",
        "one rank of ep gets X times the tokens that each other does",
        type=positive_number,
    )
    cluster = parser.group("the cluster")
    add = cluster.add
    add(
        "--ranks N",
        "plan for this many ranks, and project the times to them",
        type=whole_number(1, MAX_RANKS),
    )
    add(
        "--ranks-per-host N",
        "on each host of a dry run or a projection (default: as measured, or 8)",
        type=count,
    )
    add_device_memory_option(cluster, "as measured")
    add(
        "--tflops X",
        "what one device sustains, which gives the time of a whole step",
        type=positive_number,
    )
    timing = parser.group("how to time the calls")
    add, source = timing.add, timing.exclusive()
    source.add("--dry-run", "only list the calls and the memory, which needs no MPI and no cluster")
    source.add(
        "--from CSV",
        "project from saved sweeps, in place of measuring",
        type=Path,
        nargs="+",
        dest="saved",
    )
    add("--backend NAME", "the library to run on (default: nccl on GPUs, or else mpi)")
    add("--passes N", "time each call N times (default: 3 to 25)", type=whole_number(1))
    add_launch_options(parser, rank_lists=False)
    add_output_options(parser, benchmark=False)
    return parser
