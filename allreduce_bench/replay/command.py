"""The `replay` command."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from allreduce_bench.analysis.row_findings import wrong_result_finding
from allreduce_bench.backends import registry
from allreduce_bench.errors import EXIT_OK
from allreduce_bench.job import Job, Run
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import collect_findings, user_console
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.replay import summary
from allreduce_bench.replay.runner import Replay
from allreduce_bench.replay.traces.calls import Trace
from allreduce_bench.replay.traces.groups import StatedGroup
from allreduce_bench.replay.traces.reading import read_trace
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.rows import ReplayRow, new_run_id
from allreduce_bench.units import counted, time_left
from allreduce_bench.world import SharedRefusal, detect_launcher

_FLAGS_UNUSED_IN_DRY_RUN = ("backend", "passes", "np", "hostfile", "hosts", "repeats", "vary")


class ReplayJob(Job):
    command = ("allreduce_bench", "replay")
    row_type = ReplayRow

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._args = args
        self._asked = None if args.backend is None else registry.parse_backends(args.backend)
        self.thread_level = registry.min_thread_level(self._asked or [])
        self.uses_gpus = registry.may_use_gpus(self._asked)

    def run(self, run: Run) -> None:
        world, path = run.world, self._args.trace

        def show_progress(text: str) -> None:
            world.progress.enter(f"the reading of {path.name}", slow=True, remark=text)

        show_progress("")
        groups = self._args.groups
        trace = world.run_on_rank_0(lambda: read_with_progress(path, show_progress, groups))
        world.progress.enter("the search for backends", slow=True)
        names, left_out = choose_backends(self._asked, world, True, Strictness.LENIENT)
        for finding in left_out:
            if finding.subject != "horovod":
                run.warn(finding)
        # Unless it was asked for, Horovod runs only where there is no other backend.
        names = [name for name in names if self._asked or names == [name] or name != "horovod"]
        for line in summary.describe_trace(trace, path.name):
            run.say(line)
        for finding in summary.gap_warnings(trace, path.name):
            run.warn(finding)
        if world.size == 1:
            raise SharedRefusal("one rank communicates nothing. Use -np 2 or more, or --dry-run")
        run.say(f"# Replayed on {run.describe()}")
        run.say("# Calls keep their size and order, and run one at a time with no compute between")
        ops = "" if trace.has_ops else ", and each reduction is a sum"
        run.say(f"# The traced roots and peers are not kept{ops}")
        run.print_libraries()
        run.planned_rows = len(names) * (len({call.kind for call in trace.calls}) + 1)
        totals = [self._replay(run, trace, name) for name in names]
        if not any(total.status in ("ok", "wrong") for total in totals):
            message = "no backend could replay the whole trace"
            run.warn(Finding("result", "unknown", message, remedy="Choose another with --backend"))

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        if not args.dry_run:
            return None
        if (launcher := detect_launcher()) and launcher.rank:
            return EXIT_OK
        with user_console(args) as console:
            _dry_run(args, console)
        return EXIT_OK

    def _replay(self, run: Run, trace: Trace, backend: str) -> ReplayRow:
        """Replay the trace on one backend, report the result, and return the row of its total."""
        replay = Replay(trace, backend, run.world, self._args.passes)
        replay.run()
        rows = replay.rows(*summary.traced_rows(trace, self._args.trace.name, run.id))
        total = rows[-1]
        run.record(*rows)
        run.say(f"\n# {backend}: the slowest rank's time, as the median over passes")
        if replay.parts > 1:
            run.say(f"# run in {replay.parts} parts, as the groups differ or memory is short")
        for line in summary.replay_table(trace, rows):
            run.say(line)
        run.report(*(wrong_result_finding(row) for row in rows[:-1] if row.status == "wrong"))
        if total.status == "ok":
            message = f"{backend} gave correct results in {counted(total.calls, 'call')}"
            message += " that could be read" if trace.gaps else ""
            run.report(Finding("result", "pass", message, subject=backend))
        elif total.status != "wrong":
            message = f"on {backend}, {total.note}"
            optional = not self._asked
            run.warn(Finding("coverage", "unknown", message, subject=backend, tolerated=optional))
        return total


def read_with_progress(
    path: Path, show: Callable[[str], None], groups: Sequence[StatedGroup] = ()
) -> Trace:
    """Read a trace, and pass the time that is left to `show` about once a second."""
    began = shown = time.monotonic()

    def on_progress(done: float) -> None:
        nonlocal shown
        if time.monotonic() > shown + 1:
            shown = time.monotonic()
            show(time_left(shown - began, done))

    return read_trace(path, on_progress, groups)


def _dry_run(args: Namespace, console: Console) -> None:
    """Print and save what the trace holds, without starting any ranks."""
    files, name = ReplayJob.open_files(args, console), args.trace.name
    if unused := [f"--{flag}" for flag in _FLAGS_UNUSED_IN_DRY_RUN if getattr(args, flag)]:
        console.warn(f"a dry run starts no ranks, so it does not use {', '.join(unused)}")
    with collect_findings(files.verdicts, console) as findings:
        trace = read_with_progress(
            args.trace, lambda text: console.status(f"reading {text}"), args.groups
        )
        rows, total = summary.traced_rows(trace, name, new_run_id())
        files.add_rows([*rows.values(), total])
        for line in [
            *summary.describe_trace(trace, name),
            *summary.dry_run_table(trace, rows, total),
        ]:
            console.say(line)
        findings += summary.gap_warnings(trace, name)
        for finding in findings:
            console.warn(str(finding))
        findings.append(Finding("result", "unknown", "a dry run measures nothing", tolerated=True))
