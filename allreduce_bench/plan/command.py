"""The `plan` command."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.backends import registry
from allreduce_bench.commands.saved import latest_campaigns, load_results
from allreduce_bench.devices.driver import gpu_of_rank
from allreduce_bench.errors import EXIT_OK, BadInput
from allreduce_bench.frameworks.transformers import require_transformers_for
from allreduce_bench.host import available_memory, ranks_on_same_machine
from allreduce_bench.job import Job, Run
from allreduce_bench.job.base import LaunchOptions
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import choose_hosts, collect_findings, user_console
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.plan.estimate import Timings
from allreduce_bench.plan.measuring import measure, measure_and_project, placement_of
from allreduce_bench.plan.model import read_model
from allreduce_bench.plan.placement import Placement
from allreduce_bench.plan.planner import DeviceMemory, Planner
from allreduce_bench.plan.projection import SavedSweeps
from allreduce_bench.replay.traces.calls import TracedCall
from allreduce_bench.results.findings import Finding, Strictness, exit_code_of
from allreduce_bench.results.rows import ReplayRow, new_run_id, now
from allreduce_bench.units import counted
from allreduce_bench.world import SharedRefusal, World, detect_launcher

USUAL_RANKS_PER_HOST = 8


class PlanJob(Job):
    command = ("allreduce_bench", "plan")
    row_type = ReplayRow

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._args, self._asked = args, args.backend and registry.parse_backends(args.backend)
        if len(self._asked or ()) > 1:
            raise BadInput("layouts are compared on one backend. Name the one that you train on")
        self.thread_level = registry.min_thread_level(self._asked or [])
        self.uses_gpus = registry.may_use_gpus(self._asked)
        if not detect_launcher():
            require_transformers_for(args.model)

    def default_ranks(self) -> int:
        """Return the layout's ranks, if one host could well have that many."""
        wanted = self._args.layout.ranks if self._args.layout and not self._args.ranks else 0
        return wanted if 1 < wanted <= USUAL_RANKS_PER_HOST else super().default_ranks()

    def run(self, run: Run) -> None:
        world, args, planners = run.world, self._args, list[Planner]()
        if world.size == 1:
            raise SharedRefusal("one rank communicates nothing. Use -np 2 or more, or --dry-run")
        backend, here = self._choose_backend(run), placement_of(world)
        target, memory = self._target(here), _device_memory(world, backend)

        def plan() -> list[TracedCall]:
            planners.append(Planner(args, read_model(args.model), target, memory))
            return planners[0].distinct_calls

        world.progress.enter(f"the reading of {args.model}", slow=True)
        calls = world.run_on_rank_0(plan)
        for line in planners[0].heading if planners else ():
            run.say(line)
        run.say(
            f"# Timing {counted(len(calls), 'distinct call')} over {backend} on {run.describe()}"
        )
        run.print_libraries()
        if target is here:
            timings, replay = measure(calls, backend, world, args.passes)
        else:
            timings, replay = measure_and_project(calls, target, backend, world, args.passes)
        if planners:
            blank = replay.with_conditions(_blank_row(run.id, planners[0], target))
            conclusion = planners[0].conclude(
                timings, replace(blank, np=target.ranks, hosts=target.host_count, status="ok")
            )
            run.planned_rows = len(conclusion.rows)
            run.record(*conclusion.rows)
            run.report(*conclusion.findings)
            _print(run.console, conclusion.lines, conclusion.findings)

    def _choose_backend(self, run: Run) -> str:
        """Return the backend that was asked for, or else the first on GPUs, or else the first."""
        run.world.progress.enter("the search for backends", slow=True)
        names, left_out = choose_backends(self._asked, run.world, True, Strictness.NORMAL)
        for finding in left_out:
            if finding.subject != "horovod":
                run.warn(finding)
        if not names:
            raise SharedRefusal("no backend can run here. Run `allreduce-bench doctor` to see why")
        return max(names, key=lambda name: bool(registry.backend_record(name).count_gpus))

    def _target(self, here: Placement) -> Placement:
        """Return the ranks to plan for, which are those here unless the flags say otherwise."""
        ranks, per_host = self._args.ranks or here.ranks, self._args.ranks_per_host
        if ranks == here.ranks and per_host in (None, here.ranks_per_host):
            return here
        usual = _ranks_per_host(here.ranks_per_host, here.host_count > 1)
        return Placement.filling(ranks, per_host or usual)

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        if not (args.dry_run or args.saved):
            return None
        if (launcher := detect_launcher()) and launcher.rank:
            return EXIT_OK
        with user_console(args) as console:
            return _plan_without_ranks(args, console)


def _ranks_per_host(measured: float, on_several_hosts: bool) -> int:
    """Return the ranks on each host of a projection. One host may not have been full."""
    return round(measured if on_several_hosts else max(measured, USUAL_RANKS_PER_HOST))


def _device_memory(world: World, backend: str) -> DeviceMemory:
    """Return the least that any rank has free. Collective."""
    if registry.backend_record(backend).count_gpus:
        gpu = gpu_of_rank(world.gpu_index)
        gpu.make_current()
        return DeviceMemory(min(world.allgather(gpu.free_bytes())), "which a GPU has free")
    share = available_memory() / len(ranks_on_same_machine(world.facts, world.rank))
    return DeviceMemory(min(world.allgather(share)), "a rank's share of its host's memory", False)


def _plan_without_ranks(args: Namespace, console: Console) -> int:
    """Plan for a dry run, or from saved sweeps, and return the exit code."""
    files = PlanJob.open_files(args, console)
    unused = ("passes", "repeats", "vary", *["backend"] * (not args.saved))
    if given := [f"--{flag}" for flag in unused if getattr(args, flag)]:
        console.warn(f"nothing is measured, so there is no use for {', '.join(given)}")
    with collect_findings(files.verdicts, console) as findings:
        sweeps = None
        if args.saved:
            sweeps = SavedSweeps(latest_campaigns(load_results(args.saved)).rows, args.backend)
        target = _described_placement(args, sweeps, console)
        planner = Planner(args, read_model(args.model), target, None)
        timings = sweeps.project(planner.distinct_calls, target) if sweeps else Timings()
        blank = replace(_blank_row(new_run_id(), planner, target), backend=timings.backend)
        conclusion = planner.conclude(timings, blank)
        files.add_rows(conclusion.rows)
        findings += conclusion.findings
        _print(console, [*planner.heading, *conclusion.lines], findings)
        PlanJob.draw_plot(files, console)
    return exit_code_of(findings)


def _described_placement(
    args: Namespace, sweeps: SavedSweeps | None, console: Console
) -> Placement:
    """Return the ranks and hosts of the flags, or else of the layout, or else of the sweeps."""
    slots = [host.slots for host in choose_hosts(LaunchOptions.from_args(args), console)["hosts"]]
    ranks = args.ranks or (args.np and args.np[0]) or sum(slots)
    ranks = ranks or (args.layout and args.layout.ranks) or (sweeps and sweeps.ranks)
    if not ranks:
        raise BadInput("a dry run must know the number of ranks. Give --ranks, or a --layout")
    if ranks <= sum(slots) and not args.ranks_per_host:
        return Placement([host for host, count in enumerate(slots) for _ in range(count)][:ranks])
    usual = _ranks_per_host(sweeps.ranks_per_host, sweeps.has_network) if sweeps else None
    return Placement.filling(
        ranks, args.ranks_per_host or max(slots, default=usual or USUAL_RANKS_PER_HOST)
    )


def _blank_row(run_id: str, planner: Planner, target: Placement) -> ReplayRow:
    return ReplayRow(
        run_id=run_id,
        timestamp=now(),
        backend="plan",
        np=target.ranks,
        hosts=target.host_count,
        status="unchecked",
        trace=planner.model.name,
        collective="",
        calls=0,
        size_bytes=0,
    )


def _print(console: Console, lines: Sequence[str], findings: Sequence[Finding]) -> None:
    for line in lines:
        console.say(line)
    for finding in findings:
        if finding.check == "memory" or finding.fails:
            console.say(f"{finding.status.upper()}: {finding}")
