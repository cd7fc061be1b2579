"""The flags of `model-bench`, and the checks that refuse impossible requests."""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from allreduce_bench.backends.registry import backend_record
from allreduce_bench.cases.models import HUGGING_FACE
from allreduce_bench.cli.options import (
    Parser,
    add_launch_options,
    add_output_options,
    positive_number,
    whole_number,
)
from allreduce_bench.errors import BadInput, choose, choose_many
from allreduce_bench.units import counted, parse_bytes
from model_bench.catalog import BACKENDS, FRAMEWORKS, KUNGFU_NAMES, LANGUAGE_MODELS, STRATEGIES
from model_bench.settings import Settings

_BACKENDS = tuple(dict.fromkeys(name for names in BACKENDS.values() for name in names))
PRECISIONS = ("fp32", "bf16")
OPTIMIZERS = ("sgd", "momentum", "adam")
_EXPLAINABLE_STRATEGIES = (("allreduce",), ("fsdp",))


def make_parser() -> Parser:
    parser = Parser(
        "model-bench",
        "Train on many ranks, and report img/sec ±1.96σ.",
        examples=[
            "-np 2 --model SmallCNN --explain",
            "-np 1,2,4 --model TinyGPT --strategy fsdp --csv train.csv",
        ],
    )
    count: dict[str, Any] = {"type": whole_number(1), "metavar": "N"}
    training = parser.add_argument_group("training")
    add = training.add_argument
    add(
        "--model",
        help=f"ResNet50 (the default), SmallCNN, DeepMLP, {', '.join(LANGUAGE_MODELS)}, "
        f"{HUGGING_FACE}, a Keras application, FILE.keras, or module:function",
    )
    add("--framework", help="keras or torch (default: torch for its models and under torchrun)")
    add("--sequence-length", help="tokens per sample (default: 128, or 32 for TinyGPT)", **count)
    add("--precision", help="fp32 (the default), or bf16 to compute in bfloat16")
    add("--image-size", help="pixels per side (default: the model's own)", **count)
    add("--batch-size", help="per worker (default: 32)", **count)
    add("--num-warmup-batches", type=whole_number(0), metavar="N", help="default: 10")
    add("--num-batches-per-iter", help="default: 10", **count)
    add("--num-iters", help="default: 10", **count)
    add("--optimizer", help=f"{', '.join(OPTIMIZERS)} (default: sgd)")
    add("--learning-rate", type=positive_number, help="default: 0.01, or 0.001 for adam")
    add("--seed", type=whole_number(0), help="default: random, and printed")
    add("--no-cuda", action="store_true", help="use the CPU even if there is a GPU")
    mode = training.add_mutually_exclusive_group().add_argument
    mode("--xla", action="store_true", help="compile the forward and backward pass with XLA")
    mode("--eager", action="store_true", help="run op by op, with no graph")

    add = parser.add_argument_group("sharing updates").add_argument
    add("--strategy", metavar="LIST", help=f"{', '.join(STRATEGIES)} (default: allreduce)")
    add("--kf-optimizer", metavar="NAME", help=f"KungFu's names: {', '.join(KUNGFU_NAMES)}")
    add("--backend", help=f"{', '.join(_BACKENDS)} (default on CPUs: cpu, or torch-gloo for torch)")
    add("--fp16-allreduce", action="store_true", help="exchange gradients as float16")
    add("--fusion-size", metavar="SIZE", help="pack gradients into buckets of up to this size")
    add("--fuse", action="store_true", help="pack all gradients into one buffer, as in KungFu")
    add(
        "--overlap",
        choices=("auto", "on", "off"),
        help="send during the backward pass (auto: across hosts, in graph mode)",
    )
    add("--explain", action="store_true", help="measure where a step's time goes")
    add("--num-ps", help="ranks that are parameter servers (default: 1)", **count)
    add("--no-split-var", action="store_true", help="keep each variable whole on one server")
    add(
        "--num-towers",
        type=whole_number(1, 256),
        metavar="N",
        help="devices in one process (default: 2)",
    )
    add("--resize-schedule", metavar="ITERS:WORKERS,...", help="such as 3:2,3:4,3:1")
    add("--resize-from", metavar="FILE_OR_URL", help="poll this for the number of workers")

    add = parser.add_argument_group("real data and whole runs").add_argument
    add("--data-dir", type=Path, metavar="PATH", help="a folder of images per class, or an .npz")
    add("--num-passes", help="train whole passes over the data, in place of --num-iters", **count)
    add("--checkpoint-dir", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--start-from", type=Path, metavar="DIR", help="start from this checkpoint, read-only")
    add("--profile", type=Path, metavar="DIR", help="write the framework's trace of 3 extra steps")
    add("--cprofile", action="store_true", help="print where rank 0's Python time goes")
    add_launch_options(parser)
    add_output_options(parser)
    return parser


def settings_from(args: Namespace) -> Settings:
    """Return the checked settings. Their framework is Keras unless --framework was given."""
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    strategies, backend = _strategies_and_backend(args)
    schedule = args.resize_schedule
    given |= {
        "strategies": strategies,
        "optimizer": args.optimizer and choose("optimizer", args.optimizer, OPTIMIZERS),
        "framework": args.framework and choose("framework", args.framework, FRAMEWORKS),
        "precision": args.precision and choose("precision", args.precision, PRECISIONS),
        "backend": backend,
        "fusion_size": None if args.fusion_size is None else parse_bytes(args.fusion_size),
        "resize_schedule": None if schedule is None else _parse_schedule(schedule),
    }
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    if conflict := next(_conflicts(args, settings), None):
        raise BadInput(conflict)
    return settings


def _strategies_and_backend(args: Namespace) -> tuple[tuple[str, ...] | None, str | None]:
    """Return what --strategy, --backend and --kf-optimizer ask for, with None for a default."""
    backend = args.backend and choose("backend", args.backend, _BACKENDS)
    if args.kf_optimizer is None:
        if args.strategy is None:
            return None, backend
        return tuple(choose_many("strategy", args.strategy, STRATEGIES)), backend
    if args.strategy:
        raise BadInput("--kf-optimizer and --strategy both choose the strategy. Give only one")
    name = choose("KungFu optimizer", args.kf_optimizer, KUNGFU_NAMES)
    strategy, implied = KUNGFU_NAMES[name]
    if implied and backend not in (None, implied):
        raise BadInput(f"{name} means --backend {implied}, not {backend}. Drop --backend")
    return (strategy,), implied or backend


def _parse_schedule(text: str) -> tuple[tuple[int, int], ...]:
    phases = [
        re.fullmatch(r"\s*([1-9]\d{0,8}):([1-9]\d{0,8})\s*", part) for part in text.split(",")
    ]
    if not all(phases):
        raise BadInput(
            f"bad schedule {text!r}. Give ITERATIONS:WORKERS pairs above 0, such as 3:2,3:4,3:1"
        )
    return tuple((int(phase[1]), int(phase[2])) for phase in phases if phase)


def _conflicts(args: Namespace, s: Settings) -> Iterator[str]:
    """Yield a message for each combination of flags that cannot work."""
    strategies = [STRATEGIES[name] for name in s.strategies]
    # `independent` is the baseline for any backend, so it takes the same command line.
    takes_backend = any(info.uses_backend for info in strategies) or "independent" in s.strategies
    if (args.backend or s.fp16_allreduce or s.fusion_size or args.overlap) and not takes_backend:
        yield (
            "--backend, --fp16-allreduce, --fusion-size and --overlap apply to allreduce and sma. "
            "Drop them"
        )
    is_fsdp_only = "fsdp" in s.strategies and "allreduce" not in s.strategies
    if (s.fp16_allreduce or s.fusion_size or s.fuse) and is_fsdp_only:
        yield (
            "fsdp sends a block at a time, so --fp16-allreduce, --fusion-size and --fuse do not "
            "apply. Drop them; --precision bf16 halves the weights that it sends"
        )
    # Pair averaging always sends the model as one buffer.
    if s.fuse and not takes_backend and "pair-averaging" not in s.strategies:
        yield "--fuse applies to allreduce and sma. Drop it"
    if s.fuse and s.fusion_size:
        yield "--fuse and --fusion-size both set the buckets. Give only one"
    if s.overlap == "on" and (s.fuse or s.backend == "nccl+cpu"):
        yield "with --fuse or nccl+cpu nothing is sent until the backward pass ends. Drop --overlap"
    if (args.num_ps or s.no_split_var) and not any(info.has_servers for info in strategies):
        yield (
            "--num-ps and --no-split-var apply to parameter servers. "
            "Add --strategy ps-sync or ps-async"
        )
    if args.num_towers and not s.towers:
        yield "--num-towers applies to towers. Add --strategy towers or towers-ps"
    if s.resize_schedule and s.resize_from:
        yield "--resize-schedule and --resize-from both set the size. Give only one"
    if s.is_elastic and s.strategies != ("allreduce",):
        yield "resizing works only with --strategy allreduce. Drop the others"
    if s.is_elastic and s.num_passes:
        yield "resizing counts iterations, not passes. Drop --num-passes"
    if s.explain and (s.is_elastic or s.num_passes or s.strategies not in _EXPLAINABLE_STRATEGIES):
        yield (
            "--explain works on one strategy at a time, allreduce or fsdp. Give only that one, "
            "without --num-passes or resizing"
        )
    if s.num_passes and not s.data_dir:
        yield "--num-passes counts passes over real data. Add --data-dir"
    if s.checkpoint_dir and len(strategies) > 1:
        yield "one checkpoint cannot hold several strategies. Run them one at a time"
    if s.data_dir and not s.data_dir.exists():
        yield f"there is no {s.data_dir}. Give a folder of images, or an .npz"
    if s.backend and backend_record(s.backend).count_gpus and s.no_cuda:
        yield "NCCL needs a GPU. Drop --no-cuda, or choose another backend"
    if args.thread_level not in (None, "multiple", s.min_thread_level):
        yield "training calls MPI from several threads. Drop --thread-level"


def check_ranks(settings: Settings, ranks: int) -> None:
    """Refuse a number of ranks that the strategies or the resize schedule cannot use."""
    for name in settings.strategies:
        if STRATEGIES[name].has_towers and ranks > 1:
            raise BadInput(
                f"{name} runs in one process, not {ranks}. Use -np 1 with --num-towers, in a run "
                "apart from the other strategies"
            )
        if STRATEGIES[name].has_servers and settings.num_ps >= ranks:
            raise BadInput(
                f"{name} with {settings.num_ps} of {ranks} ranks as servers leaves no worker. "
                "Raise -np or lower --num-ps"
            )
    largest = max((workers for _, workers in settings.resize_schedule), default=0)
    if largest > ranks:
        raise BadInput(
            f"the schedule grows to {largest} workers, but the job has only "
            f"{counted(ranks, 'rank')}. Use -np {largest}"
        )
