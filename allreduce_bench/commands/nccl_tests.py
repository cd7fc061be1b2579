"""Translating nccl-tests' flags to ours. An unsupported one is refused, with advice."""

from argparse import Namespace
from typing import NamedTuple

from allreduce_bench.cases.case import PIPELINED_CALLS
from allreduce_bench.cases.dtypes import DTYPES, OPS
from allreduce_bench.cases.sizes import DEFAULT_SIZES
from allreduce_bench.errors import BadInput, Default
from allreduce_bench.units import parse_bytes

_DTYPES = {"half": "float16", "float": "float32", "double": "float64", "all": ",".join(DTYPES)}
_NEAREST = {"uint32": "int32", "uint64": "int64", "mulsum": "avg"}
_TIMINGS = {0: "pipelined", 1: "isolated"}
_REGISTRATIONS = {1: "local", 2: "symmetric"}
_DEFAULT_INCREMENT = "1M"


class _FixedFlag(NamedTuple):
    """A flag that is accepted only with the one value that matches what we do, if there is one."""

    flags: str
    value: str | None
    advice: str


_NO_EQUIVALENT = "There is no equivalent, so drop it"
_DEVICE_API = "Only NCCL's own collectives are measured, so drop it"
_STEPS = "For each step's time, use --verbose or --samples"
FIXED_FLAGS = (
    _FixedFlag("-t --nthreads", "1", "Each GPU gets its own process, so use -g"),
    _FixedFlag("-m --agg_iters", "1", "For many tensors in a step, use --model"),
    _FixedFlag("-N --run_cycles", "1", "Use --repeats"),
    _FixedFlag("-r --root", "0", "The root is always rank 0, so list that host first"),
    _FixedFlag(
        "-a --average", "1", "Drop it: the table has the slowest rank, and --csv the mean too"
    ),
    _FixedFlag("-J --output_file", None, "Use --csv for the rows, or --json for the verdict"),
    _FixedFlag("-S --report_timestamps", "0", "Every row that --csv saves has a timestamp"),
    _FixedFlag("-I --per_iter_timing", "0", _STEPS),
    _FixedFlag("-K --per_iter_skip", "0", _STEPS),
    _FixedFlag("-x --cta_policy", None, "Set NCCL_CTA_POLICY"),
    _FixedFlag("-D --device_implementation", "0", _DEVICE_API),
    _FixedFlag("-V --device_cta_count", None, _DEVICE_API),
    *(
        _FixedFlag(flags, "0", _NO_EQUIVALENT)
        for flags in (
            *("-p --parallel_init", "-y --stream_null", "-C --report_cputime"),
            *("-M --memory", "-u --unalign"),
        )
    ),
)


def translate_nccl_tests_flags(args: Namespace) -> Namespace:
    """Return a copy of the arguments in which each nccl-tests flag has set its equivalent.

    It also has `is_pasted`, which asks for nccl-tests' method, `pipelined_calls` and
    `graph_launches`.
    """
    _refuse_unsupported_flags(args)
    translated, sizes = vars(args).copy(), _translate_sizes(args)
    is_pasted = bool(sizes or (args.gpus and args.sizes is None and args.model is None))
    if is_pasted and isinstance(args.timing, Default):
        translated["timing"] = Default(_TIMINGS[args.blocking or 0])
    # nccl-tests times its -n calls in one loop, which is one step of ours.
    is_one_loop = is_pasted and translated["timing"].strip().lower() == "pipelined"
    calls = args.iters if is_one_loop and args.iters else PIPELINED_CALLS
    warmup_steps = args.warmup_iters
    if is_one_loop and warmup_steps:
        warmup_steps = -(-warmup_steps // calls)
    launches = args.cudagraph or int(args.graph)
    translated |= {"is_pasted": is_pasted, "pipelined_calls": calls, "graph_launches": launches}
    op = args.redop or args.op  # nccl-tests also accepts --op.
    if op.strip().lower() == "all":
        op = ",".join(OPS)
    if not args.redop:
        translated["op"] = op
    for their_flags, name, value in (
        ("-b, -e, -f, -i", "sizes", sizes),
        ("-n", "steps", None if is_one_loop else args.iters),
        ("-w", "warmup_steps", warmup_steps),
        ("-R", "register", _REGISTRATIONS.get(args.local_register)),
        ("-d", "dtype", args.datatype and _DTYPES.get(args.datatype.lower(), args.datatype)),
        ("-o", "op", args.redop and op),
        ("-z", "timing", _TIMINGS.get(args.blocking)),
        ("-T", "timeout", args.test_timeout),
    ):
        if value is None:
            continue
        if translated[name] not in (None, value) and not isinstance(translated[name], Default):
            flag = name.replace("_", "-")
            raise BadInput(f"--{flag} and {their_flags} set the same option. Give only one")
        translated[name] = value
    return Namespace(**translated)


def _refuse_unsupported_flags(args: Namespace) -> None:
    if args.iters and (args.minbytes, args.maxbytes, args.gpus) == (None, None, None):
        raise BadInput(
            "-n means iterations in nccl-tests, but ranks in mpirun. Write --steps "
            f"{args.iters} or -np {args.iters}"
        )
    for fixed in FIXED_FLAGS:
        short, long = fixed.flags.split()
        if (given := getattr(args, long.lstrip("-"))) not in (None, fixed.value):
            raise BadInput(f"nccl-tests' {short} {given} is not supported. {fixed.advice}")
    for flag, name in (("-d", args.datatype), ("-o", args.redop)):
        if nearest := _NEAREST.get(str(name).lower()):
            raise BadInput(f"{name} is not supported. The nearest is {flag} {nearest}")
    if args.blocking not in (None, *_TIMINGS):
        raise BadInput(
            f"nccl-tests' -z {args.blocking} is not supported. The nearest is -z 1, which waits "
            "for each call and then for a barrier"
        )


def _translate_sizes(args: Namespace) -> str | None:
    """Return -b, -e, -f and -i as a value for --sizes, or None if none of them was given."""
    if (args.minbytes, args.maxbytes, args.stepfactor, args.stepbytes) == (None,) * 4:
        return None
    # As in nccl-tests, a factor above 1 overrides an increment.
    if args.stepfactor not in (None, "0", "1"):
        step = f"x{args.stepfactor}"
    elif args.stepfactor or args.stepbytes:
        step = f"+{args.stepbytes or _DEFAULT_INCREMENT}"
    else:
        step = "x2"
    if step == "+0":
        raise BadInput("-i 0 would repeat one size for ever. Give a size above 0, or use -f")
    if args.maxbytes == "0":
        raise BadInput("-e 0 sends no data. The nearest is --collective barrier")
    smallest, last = DEFAULT_SIZES.split(":")
    first = args.minbytes or smallest
    if first == "0":  # An empty message has no rate, so start from the next size.
        first = step[1:] if step.startswith("+") else smallest
    if parse_bytes(first) > parse_bytes(args.maxbytes or last):
        raise BadInput(f"the first size, {first}, is above -e {args.maxbytes or last}. Raise -e")
    return f"{first}:{args.maxbytes or last}:{step}"
