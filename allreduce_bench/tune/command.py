"""The `tune` command."""

from argparse import Namespace
from collections import Counter

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import choose_dtype, dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.sizes import parse_sizes
from allreduce_bench.commands.workload import tensors_of
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_FAULT_FOUND, BadInput, choose, choose_many
from allreduce_bench.job.base import LaunchOptions
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import choose_launch_command, collecting, user_console
from allreduce_bench.replay.command import read_with_progress
from allreduce_bench.replay.traffic import trace_findings
from allreduce_bench.results.finding_files import FORMATS, IN_A_FOLDER, FindingFiles
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.recording import Outputs
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.tune.folder import TuningFolder
from allreduce_bench.tune.goals import Goal, sweep, sweeps_around
from allreduce_bench.tune.launches import Launches
from allreduce_bench.tune.libraries import BACKENDS, library_of
from allreduce_bench.tune.proof import Unmeasured
from allreduce_bench.tune.tuning import Tuning
from allreduce_bench.tune.verdicts import MORE_TIME
from allreduce_bench.units import MIB, counted, parse_bytes
from allreduce_bench.world import detect_launcher

USUAL_SIZES, SIZES_IF_QUICK = "4:16M", "4:64M"
_QUICK_US_PER_MIB = 4000  # so that 64 MiB takes a quarter of a second
_SECONDS_FOR_EACH_STAGE = 270
_HOROVODS_MODEL = "ResNet50"


def run(args: Namespace) -> int:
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
            files.add_file("json", args.out / IN_A_FOLDER)
            with collecting(files, console) as findings:
                return _tune(args, folder, findings, console)


def _tune(args: Namespace, folder: TuningFolder, findings: list[Finding], console: Console) -> int:
    backend = args.backend and choose("backend to tune", args.backend, BACKENDS)
    asked = LaunchOptions.from_args(args)
    launch_command = choose_launch_command(asked, console)
    ranks, *others = asked.np or [launch_command.slots or 2]
    if others or ranks == 1:
        raise BadInput("tune is for one number of ranks, of 2 or more. Give that to -np")
    launch_command.check_slots(ranks)
    goals, whole = _goals(args, backend == "horovod", findings, console)
    budget = args.budget or _SECONDS_FOR_EACH_STAGE * (len(goals) + 1 + bool(whole))
    if folder.drop_old_rules():
        console.say(
            "# The file of rules that release 0.1 wrote is left out, since a rank that cannot "
            "read it corrupts the results of the others. Source the new env.sh to be rid of it"
        )
    launches = Launches(launch_command, ranks, asked.timeout, budget, console)
    given = {"--backend": backend, "--timeout": asked.timeout, "--thread-level": asked.thread_level}
    launches.arguments = [f"{flag}={value}" for flag, value in given.items() if value]
    try:
        first = launches.run(sweep("allreduce", [MIB]), {})
        if first.problem or not isinstance(row := first.rows[0], CollectiveRow):
            raise Unmeasured(first)
        launches.arguments.append(f"--backend={row.backend}")
        library = library_of(row, row.parameters)
        is_quick = row.time_us and row.time_us < _QUICK_US_PER_MIB
        if not (args.sizes or goals[0].is_whole or whole) and is_quick:
            goals = [sweep(goal.name, parse_sizes(SIZES_IF_QUICK)) for goal in goals]
        hosts = counted(library.site.hosts, "host")
        console.say(f"# Tuning {library.site.version} for {counted(ranks, 'rank')} on {hosts}")
        Tuning(library, launches, folder, findings, args.builtin_ops_only).run(goals, whole)
    except Unmeasured as error:
        exit_code = error.outcome.exit_code or EXIT_BAD_INPUT
        if exit_code == EXIT_BAD_INPUT:
            raise BadInput(str(error)) from None
        if launches.seconds_left() <= 0:
            raise BadInput(f"the budget is too short for one launch. {MORE_TIME}") from None
        message = f"with the present settings, {error}"
        findings.append(
            Finding("result" if exit_code == EXIT_FAULT_FOUND else "run", "fail", message)
        )
        console.error(message, exit_code)
        return exit_code
    return exit_code_of(findings)


def _goals(
    args: Namespace, is_horovod: bool, findings: list[Finding], console: Console
) -> tuple[list[Goal], Goal | None]:
    """Those to search for, and the workload that they stand for."""
    is_a_sweep = args.collective or args.sizes
    if sum(map(bool, (is_a_sweep, args.model, args.trace))) > 1:
        raise BadInput(
            "--model and --trace each take the place of --collective and --sizes. Give one"
        )
    model = args.model or (
        _HOROVODS_MODEL if is_horovod and not (args.trace or is_a_sweep) else None
    )
    if (args.dtype or args.fusion_size) and not model:
        raise BadInput("--dtype and --fusion-size apply to a model's tensors. Add --model")
    if is_horovod and is_a_sweep:
        raise BadInput("Horovod's settings are for a whole workload. Give --model or --trace")
    if args.trace:
        trace = read_with_progress(args.trace, lambda text: console.status(f"reading {text}"))
        for finding in trace_findings(trace, args.trace.name):
            findings.append(finding)
            console.warn(str(finding))
        calls = Counter((call.kind.collective, call.size_bytes) for call in trace.calls)
        whole = Goal(args.trace.name, ["replay", str(args.trace.absolute())], is_whole=True)
    elif model:
        dtype = choose_dtype(args.dtype or "float32")
        name, counts = tensors_of(model, lambda note: console.say(f"# {note}"))
        itemsize, flags = dtype_named(dtype).itemsize, [f"--model={model}", f"--dtype={dtype}"]
        if args.fusion_size:
            counts = [*Fusion("buckets", parse_bytes(args.fusion_size)).apply(counts, itemsize)]
            flags.append(f"--fusion-size={args.fusion_size}")
        calls = Counter(("allreduce", count * itemsize) for count in counts)
        whole = Goal(name, ["tune-probe", *flags], is_whole=True)
    else:
        names = choose_many("collective", args.collective or "allreduce", COLLECTIVES)
        return [sweep(name, parse_sizes(args.sizes or USUAL_SIZES)) for name in names], None
    return ([whole], None) if is_horovod else (sweeps_around(calls), whole)
