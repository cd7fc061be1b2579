"""The flags of the commands that set up, check and tune a cluster."""

from pathlib import Path

from allreduce_bench.accept.reach import PATIENCE_SECONDS
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.cli.options import (
    Parser,
    add_launch_options,
    add_link_rate_option,
    add_output_options,
    as_flag_type,
    whole_number,
)
from allreduce_bench.frameworks.horovod_build import VERSION
from allreduce_bench.job.hostfile import DIALECTS
from allreduce_bench.measure.link_survey import USUAL_SIZE
from allreduce_bench.units import parse_duration


def accept() -> Parser:
    parser = Parser(
        "allreduce-bench accept",
        "Say whether a cluster is good, and what to drain. Exit 1 for a fault, or a check\n"
        f"that could not be made. A host has {PATIENCE_SECONDS:g} s to answer, or --timeout.",
        examples=["--hostfile hosts --out results --link-rate 100gbit"],
        required="--out DIR",
    )
    add = parser.add_argument_group("output").add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="for findings, report and rows")
    add("--label", metavar="TEXT", help="your own name for this run, saved in each row")
    add = parser.add_argument_group("what to check").add_argument
    add_link_rate_option(
        add,
        "what a link should carry (default: the interfaces' speed, or else the best pairs')",
    )
    add("--baseline", type=Path, metavar="DIR", help="an earlier --out, to be held against")
    add(
        "--duration",
        type=as_flag_type(parse_duration),
        help="of a burn-in, such as 10m. It runs 9 rounds or more, of about a second",
    )
    add("--backend", help="default: NCCL on GPUs, else cpu, or torch-gloo without MPI")
    add_launch_options(parser, repeats=False, rank_lists=False)
    return parser


def tune() -> Parser:
    from allreduce_bench.tune.command import SIZES_IF_QUICK, USUAL_SIZES
    from allreduce_bench.tune.libraries import BACKENDS

    parser = Parser(
        "allreduce-bench tune",
        "Try a library's algorithms and transport settings, prove the best against the present\n"
        "settings, and write an env.sh that makes any program use them.",
        examples=[
            "--hostfile hosts --out tuned",
            "--hostfile hosts --out tuned --model ResNet50 --fusion-size 25M",
        ],
        required="--out DIR",
    )
    add = parser.add_argument_group("how to tune").add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for env.sh")
    add("--backend", help=f"{', '.join(BACKENDS)} (default: NCCL on GPUs, else mpi)")
    add(
        "--budget",
        type=as_flag_type(parse_duration),
        help="default: 4m30s for each collective, and 4m30s for the allocator and the transport",
    )
    add(
        "--builtin-ops-only",
        action="store_true",
        help="vouch that your programs reduce only with MPI's own operations, and pass the same "
        "datatype on every rank. This allows algorithms that are wrong for other programs",
    )
    add = parser.add_argument_group("what to tune for").add_argument
    add("--collective", metavar="LIST", help="default: allreduce")
    add("--sizes", metavar="LIST", help=f"default: {SIZES_IF_QUICK}, or {USUAL_SIZES} if slow")
    add("--model", help="the all-reduce of this model's gradients, as for the benchmark")
    add("--dtype", help="of the model's gradients (default: float32)")
    add("--fusion-size", metavar="SIZE", help="of the buckets that your framework packs them into")
    add("--trace", type=Path, metavar="FILE", help="the calls in this trace, as for replay")
    add_launch_options(parser, repeats=False, rank_lists=False)
    return parser


def doctor() -> Parser:
    parser = Parser(
        "allreduce-bench doctor",
        "Try every backend, and look for set-up that would mislead. Exit 1 for a wrong\n"
        "result, or a backend that is installed and does not work.",
        examples=["--hostfile hosts"],
    )
    add_launch_options(parser, repeats=False)
    return parser


def links() -> Parser:
    parser = Parser(
        "allreduce-bench links",
        "Measure every pair of hosts (of ranks, on one host). Exit 1 for a slow node or link,\n"
        "or a pair with no result.",
        examples=["--hostfile hosts --csv links.csv", "--from links.csv --plot l.png"],
    )
    add = parser.add_argument_group("what to measure").add_argument
    add("--size", default=USUAL_SIZE, help="of each bandwidth message (default: %(default)s)")
    add("--backend", help="whose path to test (default: the launcher's own, MPI or Gloo)")
    add = parser.add_argument_group("how to judge it").add_argument
    add_link_rate_option(add, "judge against this, not against the healthy pairs")
    add(
        "--tolerance",
        type=whole_number(1, 99),
        default=round(DEFAULT_TOLERANCE * 100),
        metavar="PERCENT",
        help="how far below the healthy bandwidth is slow (default: %(default)s)",
    )
    add(
        "--from",
        dest="saved",
        type=Path,
        metavar="CSV",
        help="judge the latest saved runs; measure nothing",
    )
    add_launch_options(parser, repeats=False)
    add_output_options(parser, benchmark=False)
    return parser


def replay() -> Parser:
    parser = Parser(
        "allreduce-bench replay",
        "Say what a real job communicates, and run the same calls here, checked.",
        examples=["trace.json.gz --dry-run", "trace.json.gz --hostfile hosts --backend mpi,cpu"],
        required="TRACE",
    )
    add = parser.add_argument
    add(
        "trace",
        type=Path,
        metavar="TRACE",
        help="a PyTorch profile, an NCCL debug log or a Horovod timeline, gzipped or not",
    )
    add = parser.add_argument_group("how to replay it").add_argument
    add("--dry-run", action="store_true", help="only say what it holds; needs no MPI")
    add("--backend", metavar="LIST", help="default: as for the benchmark, less horovod")
    add("--passes", type=whole_number(1), metavar="N", help="default: 3 to 25, by their length")
    add_launch_options(parser)
    add_output_options(parser, benchmark=False, plots=False)
    return parser


def hostfile() -> Parser:
    parser = Parser(
        "allreduce-bench hostfile",
        "Check a hostfile of any dialect, and print it clean.",
        examples=["hosts --to mpich"],
        required="FILE",
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--to", default="openmpi", help=f"{', '.join(DIALECTS)} (default: openmpi)")
    return parser


def install_horovod() -> Parser:
    parser = Parser(
        "allreduce-bench install-horovod",
        f"Build Horovod {VERSION} against the installed TensorFlow and MPI, and check it.",
        examples=["--force"],
    )
    parser.add_argument(
        "--nccl", action="store_true", help="for GPUs; needs CUDA and NCCL's headers"
    )
    parser.add_argument("--force", action="store_true", help="rebuild even if Horovod works")
    return parser
