"""The flags of the commands that set up, check and tune a cluster."""

from pathlib import Path

from allreduce_bench.accept.reach import RESPONSE_SECONDS
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.cli.options import (
    FlagGroup,
    Parser,
    add_launch_options,
    add_link_rate_option,
    add_output_options,
    as_flag_type,
    whole_number,
)
from allreduce_bench.errors import BadInput, Default
from allreduce_bench.frameworks.horovod_build import VERSION
from allreduce_bench.job.hostfile import DIALECTS
from allreduce_bench.replay.traces.groups import parse_groups
from allreduce_bench.units import parse_duration


def _add_fabric_options(group: FlagGroup) -> None:
    group.add(
        "--rails PORT,...",
        "the networks to test, such as eth0,eth1 (default: all that the hosts share, or on GPUs "
        "each GPU's own)",
        type=as_flag_type(_parse_rails),
    )
    group.add(
        "--pairs all|sampled",
        "which pairs of hosts to measure (default: all up to 32 hosts)",
        choices=("all", "sampled"),
    )
    group.add(
        "--topology FILE",
        "Slurm's topology.conf, to name switches and load their uplinks (default: Slurm's own, "
        "inside an allocation)",
        type=Path,
    )


def _parse_rails(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise BadInput("no port is named. Give a list such as eth0,eth1")
    return list(dict.fromkeys(names))


def accept_parser() -> Parser:
    parser = Parser(
        "allreduce-bench accept",
        "Test a cluster's hosts and links, and name the nodes to drain. Exits with 1 if it finds a "
        f"fault, or cannot make a check. Each host must respond within {RESPONSE_SECONDS:g} s, or "
        "within --timeout if that is given.",
        examples=["--hostfile hosts --out results --link-rate 100gbit"],
        required="--out DIR",
    )
    add = parser.group("output").add
    add("--out DIR", "the folder for the findings, report and CSVs", required=True, type=Path)
    add("--label TEXT", "your own name for this run, saved in each row")
    add("--max-drain N", "drain nobody if more than N hosts are at fault", type=whole_number(0))
    group = parser.group("what to check")
    add_link_rate_option(group, "By default it is the interfaces' speed, or else the best pairs'")
    _add_fabric_options(group)
    group.add("--baseline DIR", "compare with the run in this earlier --out folder", type=Path)
    group.add(
        "--duration TIME",
        "add a burn-in of this length, such as 10m",
        type=as_flag_type(parse_duration),
    )
    group.add(
        "--quick", "check only this host by itself, with no sweep or report, as a prolog must"
    )
    group.add(
        "--backend NAME",
        "the library that carries the traffic (default: NCCL on GPUs, else cpu, or torch-gloo if "
        "there is no MPI)",
    )
    add_launch_options(parser, repeats=False, rank_lists=False)
    return parser


def tune_parser() -> Parser:
    from allreduce_bench.tune.command import SIZES_IF_QUICK, SIZES_IF_SLOW
    from allreduce_bench.tune.libraries import BACKENDS

    parser = Parser(
        "allreduce-bench tune",
        "Try a library's algorithms and transport settings, confirm that the best are faster than "
        "the current ones, and write them to an env.sh that you can source for any program.",
        examples=[
            "--hostfile hosts --out tuned",
            "--hostfile hosts --out tuned --model ResNet50 --fusion-size 25M",
        ],
        required="--out DIR",
    )
    add = parser.group("how to tune").add
    add("--out DIR", "the folder to write env.sh to", required=True, type=Path)
    add("--backend NAME", f"what to tune: {', '.join(BACKENDS)} (default: NCCL on GPUs, else mpi)")
    add(
        "--budget TIME",
        "the time limit, such as 10m (default: 4m30s for each collective, plus 4m30s for the "
        "allocator's and the transport's settings)",
        type=as_flag_type(parse_duration),
    )
    add(
        "--builtin-ops-only",
        "promise that your programs reduce only with MPI's own operations, and pass the same "
        "datatype on every rank. This allows algorithms that give wrong results in other programs",
    )
    add = parser.group("what to tune for (a LIST is comma-separated)").add
    add("--collective LIST", "the collectives (default: allreduce)")
    add("--sizes LIST", f"the sizes (default: {SIZES_IF_QUICK}, or {SIZES_IF_SLOW} on slow links)")
    add("--model MODEL", "the all-reduce of this model's gradients. See allreduce-bench --help")
    add("--dtype NAME", "the type of the model's gradients (default: float32)")
    add("--fusion-size SIZE", "the size of the buckets that your framework packs gradients into")
    add("--trace FILE", "the calls in this trace. See allreduce-bench replay --help", type=Path)
    add_launch_options(parser, repeats=False, rank_lists=False)
    return parser


def doctor_parser() -> Parser:
    parser = Parser(
        "allreduce-bench doctor",
        "Try every backend, and warn of any set-up that would make results misleading. Exits with "
        "1 if a result is wrong, or a backend is installed but does not work.",
        examples=["--hostfile hosts"],
    )
    add_launch_options(parser, repeats=False)
    return parser


def links_parser() -> Parser:
    parser = Parser(
        "allreduce-bench links",
        "Measure the links between hosts on each of their networks, or on one host between its "
        "ranks. Exits with 1 if a node, port or link is at fault, or could not be measured.",
        examples=["--hostfile hosts --csv links.csv", "--from links.csv --plot l.png"],
    )
    group = parser.group("what to measure")
    add = group.add
    _add_fabric_options(group)
    size = "the message size for bandwidth (default: 8M, or 256M between GPUs)"
    add("--size SIZE", size, default=Default("8M"))
    add("--backend NAME", "the library to send with (default: the launcher's own, MPI or Gloo)")
    group = parser.group("how to judge it")
    add_link_rate_option(group, "Pairs are compared with it, instead of with the healthy pairs")
    group.add(
        "--tolerance PERCENT",
        "a pair is slow if it is this far below the healthy bandwidth (default: %(default)s)",
        type=whole_number(1, 99),
        default=round(DEFAULT_TOLERANCE * 100),
    )
    group.add("--from CSV", "judge this file's latest runs instead", dest="saved", type=Path)
    add_launch_options(parser, repeats=False)
    add_output_options(parser, benchmark=False)
    return parser


def replay_parser() -> Parser:
    parser = Parser(
        "allreduce-bench replay",
        "Summarize the collectives in a real job's trace, then run, time and check the same calls.",
        examples=["trace.json.gz --dry-run", "trace.json.gz --hostfile hosts --backend mpi,cpu"],
        required="TRACE",
    )
    formats = "a PyTorch profile, an NCCL debug log or a Horovod timeline, or their folder"
    parser.add_argument("trace", type=Path, metavar="TRACE", help=formats)
    add = parser.group("how to replay it").add
    add("--dry-run", "only print the summary, which needs no MPI")
    add("--backend LIST", "the libraries to run on (default: the benchmark's, except horovod)")
    add(
        "--groups COLLECTIVE=SIZE[:STRIDE],...",
        "the groups that a Gloo trace does not state, such as allreduce=2,allgather=4:2",
        type=as_flag_type(parse_groups),
        default=(),
    )
    add("--passes N", "replay it N times (default: 3 to 25, by its length)", type=whole_number(1))
    add_launch_options(parser)
    add_output_options(parser, benchmark=False, plots=False)
    return parser


def hostfile_parser() -> Parser:
    parser = Parser(
        "allreduce-bench hostfile",
        "Check a hostfile, and print it in the format that a launcher needs.",
        examples=["hosts --to mpich"],
        required="FILE",
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="in any launcher's or scheduler's format, or a CSV")
    formats = f"the format to print: {', '.join(DIALECTS)} (default: openmpi)"
    add("--to", default="openmpi", metavar="FORMAT", help=formats)
    return parser


def install_horovod_parser() -> Parser:
    parser = Parser(
        "allreduce-bench install-horovod",
        f"Build Horovod {VERSION} against the installed TensorFlow and MPI, and check it.",
        examples=["--force"],
    )
    add = parser.add_argument
    add("--nccl", action="store_true", help="build for GPUs, which needs CUDA and NCCL's headers")
    add("--force", action="store_true", help="rebuild even if Horovod works")
    return parser
