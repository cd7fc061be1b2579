"""The `tune` command."""

import time
from argparse import Namespace
from collections import Counter

from allreduce_bench.backends.registry import may_use_gpus
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import choose_dtype, dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.sizes import parse_sizes
from allreduce_bench.commands.workload import read_model_tensors
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_FAULT_FOUND, BadInput, choose, choose_many
from allreduce_bench.job.base import LaunchOptions, default_rank_count
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import choose_launch_command, collect_findings, user_console
from allreduce_bench.replay.command import read_with_progress
from allreduce_bench.replay.summary import gap_warnings
from allreduce_bench.results.finding_files import FINDINGS_FILE_NAME, FORMATS, FindingFiles
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.recording import Outputs
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.tune.folder import TuningFolder
from allreduce_bench.tune.goals import Goal, sweep, sweeps_covering
from allreduce_bench.tune.libraries import BACKENDS, library_of
from allreduce_bench.tune.trials import TrialFailed, TrialRunner
from allreduce_bench.tune.tuning import Tuning
from allreduce_bench.tune.verdicts import RAISE_BUDGET
from allreduce_bench.units import MIB, counted, parse_bytes
from allreduce_bench.world import detect_launcher

SIZES_IF_SLOW, SIZES_IF_QUICK = "4:16M", "4:64M"
_QUICK_US_PER_MIB = 4000  # At this speed, 64 MiB takes a quarter of a second.
_SECONDS_PER_STAGE = 270
_DEFAULT_HOROVOD_MODEL = "ResNet50"


def run(args: Namespace) -> int:
    """Run `tune` with its folder locked, and return the exit code."""
    if launcher := detect_launcher():
        if launcher.rank:
            return EXIT_BAD_INPUT
        raise BadInput(
            f"tune starts many launches of its own. Drop {launcher.name}, and give the hosts with "
            "--hostfile or -H"
        )
    with user_console(args) as console:
        folder = TuningFolder(args.out)
        files = FindingFiles("tune", Outputs.from_args(args).paths(*FORMATS), console.write_stdout)
        with folder.locked():
            folder.read_script()
            files.add_file("json", args.out / FINDINGS_FILE_NAME)
            with collect_findings(files, console) as findings:
                return _tune(args, folder, findings, console)


def _tune(args: Namespace, folder: TuningFolder, findings: list[Finding], console: Console) -> int:
    """Find the library in use with a first launch, tune it, and return the exit code."""
    backend = args.backend and choose("backend to tune", args.backend, BACKENDS)
    asked = LaunchOptions.from_args(args)
    launch_command = choose_launch_command(asked, console)
    uses_gpus = may_use_gpus([backend] if backend else None)
    ranks, *others = asked.np or [launch_command.slots or default_rank_count(uses_gpus)]
    if others or ranks == 1:
        raise BadInput("tune needs a single rank count of 2 or more. Give one, such as -np 8")
    launch_command.check_slots(ranks)
    goals, workload = _choose_goals(args, backend == "horovod", findings, console)
    budget = args.budget or _SECONDS_PER_STAGE * (len(goals) + 1 + bool(workload))
    if folder.drop_old_rules():
        console.say(
            "# The file of rules that release 0.1 wrote is no longer used, since a rank that "
            "cannot read it corrupts the others' results. Source the new env.sh to turn it off"
        )
    given = {"--backend": backend, "--timeout": asked.timeout, "--thread-level": asked.thread_level}
    flags = [f"{flag}={value}" for flag, value in given.items() if value]
    end = time.monotonic() + budget
    trials = TrialRunner(launch_command, ranks, asked.timeout, end, console, folder.path, flags)
    try:
        first = trials.run(sweep("allreduce", [MIB]), {})
        if first.problem or not isinstance(row := first.rows[0], CollectiveRow):
            raise TrialFailed(first)
        trials.arguments.append(f"--backend={row.backend}")
        library = library_of(row)
        is_quick = row.time_us and row.time_us < _QUICK_US_PER_MIB
        if not (args.sizes or goals[0].is_workload or workload) and is_quick:
            goals = [sweep(goal.name, parse_sizes(SIZES_IF_QUICK)) for goal in goals]
        hosts = counted(library.site.hosts, "host")
        console.say(f"# Tuning {library.site.version} for {counted(ranks, 'rank')} on {hosts}")
        Tuning(library, trials, folder, findings, args.builtin_ops_only).run(goals, workload)
    except TrialFailed as error:
        exit_code = error.result.exit_code or EXIT_BAD_INPUT
        if exit_code == EXIT_BAD_INPUT:
            raise BadInput(str(error)) from None
        if trials.seconds_left() <= 0:
            raise BadInput(f"the budget is too short for one launch. {RAISE_BUDGET}") from None
        message = f"with the present settings, {error}"
        check = "result" if exit_code == EXIT_FAULT_FOUND else "run"
        findings.append(Finding(check, "fail", message))
        console.error(message, exit_code)
        return exit_code
    return exit_code_of(findings)


def _choose_goals(
    args: Namespace, is_horovod: bool, findings: list[Finding], console: Console
) -> tuple[list[Goal], Goal | None]:
    """Return the goals to search for, and the model or trace that they come from, if any."""
    is_sweep = args.collective or args.sizes
    if sum(map(bool, (is_sweep, args.model, args.trace))) > 1:
        raise BadInput("give only one of --model, --trace, or --collective with --sizes")
    needs_default_model = is_horovod and not (args.trace or is_sweep)
    model = args.model or (_DEFAULT_HOROVOD_MODEL if needs_default_model else None)
    if (args.dtype or args.fusion_size) and not model:
        raise BadInput("--dtype and --fusion-size apply to a model's tensors. Add --model")
    if is_horovod and is_sweep:
        raise BadInput("Horovod's settings are for a whole workload. Give --model or --trace")
    if args.trace:
        trace = read_with_progress(args.trace, lambda text: console.status(f"reading {text}"))
        for finding in gap_warnings(trace, args.trace.name):
            findings.append(finding)
            console.warn(str(finding))
        calls = Counter((call.kind.collective, call.size_bytes) for call in trace.calls)
        workload = Goal(args.trace.name, ["replay", str(args.trace.absolute())], is_workload=True)
    elif model:
        dtype = choose_dtype(args.dtype or "float32")
        name, counts = read_model_tensors(model, lambda note: console.say(f"# {note}"))
        itemsize, flags = dtype_named(dtype).itemsize, [f"--model={model}", f"--dtype={dtype}"]
        if args.fusion_size:
            counts = [*Fusion("buckets", parse_bytes(args.fusion_size)).apply(counts, itemsize)]
            flags.append(f"--fusion-size={args.fusion_size}")
        calls = Counter(("allreduce", count * itemsize) for count in counts)
        workload = Goal(name, ["tune-probe", *flags], is_workload=True)
    else:
        names = choose_many("collective", args.collective or "allreduce", COLLECTIVES)
        return [sweep(name, parse_sizes(args.sizes or SIZES_IF_SLOW)) for name in names], None
    return ([workload], None) if is_horovod else (sweeps_covering(calls), workload)
