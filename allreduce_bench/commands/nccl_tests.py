"""nccl-tests' flags, as ours. What we cannot honour is refused with the nearest thing we have."""

from argparse import Namespace
from typing import NamedTuple

from allreduce_bench.cases.dtypes import DTYPES, OPS
from allreduce_bench.cases.sizes import DEFAULT_SIZES
from allreduce_bench.defaults import Default
from allreduce_bench.errors import BadInput
from allreduce_bench.units import parse_bytes

_DTYPES = {"half": "float16", "float": "float32", "double": "float64", "all": ",".join(DTYPES)}
_NEAREST = {"uint32": "int32", "uint64": "int64", "mulsum": "avg"}
_TIMINGS = {0: "pipelined", 1: "isolated"}
_USUAL_INCREMENT = "1M"


class _Fixed(NamedTuple):
    """A flag that we take only at the value that we always work by."""

    flags: str
    value: str | None
    nearest: str


_NO_EQUAL = "We have nothing like it: drop it"
_DEVICE_API = "We call only NCCL's own collectives: drop it"
_STEPS = "For each step's time, use --verbose or --samples"
FIXED_FLAGS = (
    _Fixed("-t --nthreads", "1", "We run one process for each GPU: use -g"),
    _Fixed("-m --agg_iters", "1", "For many tensors in a step, use --model"),
    _Fixed("-N --run_cycles", "1", "Use --repeats"),
    _Fixed("-r --root", "0", "Our root is rank 0: put that host first"),
    _Fixed(
        "-a --average", "1", "We print the slowest rank's time, and save the mean as time_mean_us"
    ),
    _Fixed("-G --cudagraph", "0", "The nearest is -z 0, which queues calls back to back"),
    _Fixed("-J --output_file", None, "Use --csv for the rows, or --json for the verdict"),
    _Fixed("-S --report_timestamps", "0", "Every row that --csv saves has a timestamp"),
    _Fixed("-I --per_iter_timing", "0", _STEPS),
    _Fixed("-K --per_iter_skip", "0", _STEPS),
    _Fixed("-x --cta_policy", None, "Set NCCL_CTA_POLICY"),
    _Fixed("-D --device_implementation", "0", _DEVICE_API),
    _Fixed("-V --device_cta_count", None, _DEVICE_API),
    *(
        _Fixed(flags, "0", _NO_EQUAL)
        for flags in (
            *("-p --parallel_init", "-y --stream_null", "-C --report_cputime"),
            *("-R --local_register", "-M --memory", "-u --unalign"),
        )
    ),
)


def as_our_flags(args: Namespace) -> Namespace:
    _refuse_what_we_lack(args)
    ours = vars(args).copy()
    op = args.redop or args.op  # --op is nccl-tests' name too
    if op.strip().lower() == "all":
        op = ",".join(OPS)
    if not args.redop:
        ours["op"] = op
    for theirs, name, value in (
        ("-b, -e, -f, -i", "sizes", _sizes(args)),
        ("-n", "steps", args.iters),
        ("-w", "warmup_steps", args.warmup_iters),
        ("-d", "dtype", args.datatype and _DTYPES.get(args.datatype.lower(), args.datatype)),
        ("-o", "op", args.redop and op),
        ("-z", "timing", _TIMINGS.get(args.blocking)),
        ("-T", "timeout", args.test_timeout),
    ):
        if value is None:
            continue
        if ours[name] not in (None, value) and not isinstance(ours[name], Default):
            flag = name.replace("_", "-")
            raise BadInput(f"--{flag} and {theirs} say the same thing. Give only one")
        ours[name] = value
    return Namespace(**ours)


def _refuse_what_we_lack(args: Namespace) -> None:
    if args.iters and (args.minbytes, args.maxbytes, args.gpus) == (None, None, None):
        raise BadInput(
            f"-n {args.iters} is iterations to nccl-tests, and ranks to mpirun. Write --steps "
            f"{args.iters} or -np {args.iters}"
        )
    for fixed in FIXED_FLAGS:
        short, long = fixed.flags.split()
        if (given := getattr(args, long.lstrip("-"))) not in (None, fixed.value):
            raise BadInput(f"we cannot honour nccl-tests' {short} {given}. {fixed.nearest}")
    for flag, name in (("-d", args.datatype), ("-o", args.redop)):
        if nearest := _NEAREST.get(str(name).lower()):
            raise BadInput(f"we have no {name}. The nearest is {flag} {nearest}")
    if args.blocking not in (None, *_TIMINGS):
        raise BadInput(
            f"we cannot honour nccl-tests' -z {args.blocking}. The nearest is -z 1, which waits "
            "for each call and then for a barrier"
        )


def _sizes(args: Namespace) -> str | None:
    if (args.minbytes, args.maxbytes, args.stepfactor, args.stepbytes) == (None,) * 4:
        return None
    # As in nccl-tests, a factor above 1 wins.
    if args.stepfactor not in (None, "0", "1"):
        step = f"x{args.stepfactor}"
    elif args.stepfactor or args.stepbytes:
        step = f"+{args.stepbytes or _USUAL_INCREMENT}"
    else:
        step = "x2"
    if step == "+0":
        raise BadInput("-i 0 would repeat one size for ever. Give a size above 0, or use -f")
    if args.maxbytes == "0":
        raise BadInput("-e 0 moves nothing. The nearest is --collective barrier")
    smallest, last = DEFAULT_SIZES.split(":")
    first = args.minbytes or smallest
    if first == "0":  # an empty message has no rate, so start from the size after it
        first = step[1:] if step.startswith("+") else smallest
    if parse_bytes(first) > parse_bytes(args.maxbytes or last):
        raise BadInput(f"the first size, {first}, is above -e {args.maxbytes or last}. Raise -e")
    return f"{first}:{args.maxbytes or last}:{step}"
