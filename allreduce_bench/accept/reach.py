"""Finding which hosts respond, and which of those can reach each other."""

import json
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypedDict

import numpy as np

from allreduce_bench.accept import ping
from allreduce_bench.analysis.links.causes import find_causes
from allreduce_bench.frameworks.mpi_library import mpi_missing
from allreduce_bench.job.allocation import read_allocation
from allreduce_bench.job.hostfile import Host
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding
from allreduce_bench.units import counted

RESPONSE_SECONDS = 20.0
_MAX_PARALLEL_LAUNCHES = 32
_MAX_REASON_CHARACTERS = 400
_HOST_IS_DOWN = re.compile("no response in|No route to host|Connection (timed out|refused)")
_TRIVIAL_PROGRAM = (sys.executable, "-c", "import allreduce_bench")
_unreachable = partial(Finding, "reach", "fail", kind="NOT MEASURED")


class _PingReport(TypedDict):
    host: str
    unheard: list[int]  # the ranks whose byte did not arrive


def reachable_hosts(command: LaunchCommand, seconds: float) -> tuple[list[Host], list[Finding]]:
    """Return the hosts that can run a job together, and findings on the others or else a pass."""
    hosts, findings = list(command.hosts), list[Finding]()
    if command.name == "srun" and mpi_missing():  # The ping needs MPI. The links will tell.
        return hosts, []
    reports = _run_ping(command, hosts, seconds)
    if len(reports) < len(hosts):  # One host that is down keeps all from starting.
        hosts, findings = _responding_hosts(command, seconds)
        if len(hosts) < 2:
            return hosts, findings
        reports = _run_ping(command, hosts, seconds)
    if len(reports) < len(hosts):
        message = "each host responds by itself, but MPI does not start on them together"
        remedy = "Check the firewalls between them, and run `doctor` to see MPI's error"
        return [], [*findings, Finding("reach", "unknown", message, remedy=remedy)]
    hosts, cut_off = _connected_hosts(hosts, reports)
    passed = Finding("reach", "pass", f"All {len(hosts)} hosts respond, and reach each other")
    return hosts, [*findings, *cut_off] or [passed]


def _responding_hosts(command: LaunchCommand, seconds: float) -> tuple[list[Host], list[Finding]]:
    """Start one rank on each host separately. Return the hosts where it ran, and the findings."""

    def launch_problem(host: Host) -> str | None:
        with replace(command, hosts=[host]).start(1, _TRIVIAL_PROGRAM) as process:
            try:
                stderr = process.communicate(timeout=seconds)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                return f"no response in {seconds:g} s"
        return f"it did not start: {_launchers_reason(stderr)}" if process.returncode else None

    with ThreadPoolExecutor(_MAX_PARALLEL_LAUNCHES) as pool:
        problems = dict(zip(command.hosts, pool.map(launch_problem, command.hosts), strict=True))
    lost = {host.name: problem for host, problem in problems.items() if problem}
    responding = [host for host, problem in problems.items() if not problem]
    # If no other host responds, the fault is as likely to be in this host or its ssh.
    can_blame = len(responding) > 1 or len(lost) == len(responding) == 1
    headline = f"{fold_hosts(lost)} did not respond, and could not be measured"
    allocation, findings = read_allocation(), []
    for name, why in lost.items():
        found = _unreachable(f"{name} ({why})", hosts=(name,), headline=headline)
        if allocation and not allocation.has_all([Host(name)]):
            remedy = f"It is not a node of Slurm job {allocation.job_id}. Use Slurm's node names"
            findings.append(replace(found, status="unknown", remedy=remedy))
        elif allocation or not _HOST_IS_DOWN.search(why):  # Slurm sees to a node that is down.
            remedy = f"That may be an error of {command.name}'s and no fault of the host"
            findings.append(replace(found, status="unknown", remedy=remedy))
        elif can_blame:
            findings.append(replace(found, drains=True))
        else:
            remedy = "No other host responds, so check this one's network and ssh"
            findings.append(replace(found, remedy=remedy))
    return responding, findings


def _launchers_reason(stderr: str) -> str:
    """Return a launcher's first message in one line of whole sentences, or a traceback's last."""
    messages = filter(None, map(str.strip, re.split(r"^[-=]{20,}$", stderr, flags=re.M)))
    first = next(messages, "it gave no reason")
    if first.startswith("Traceback"):
        return first.splitlines()[-1]
    text = " ".join(first.split()).rstrip(".")
    end = text.rfind(". ", 0, _MAX_REASON_CHARACTERS) if len(text) > _MAX_REASON_CHARACTERS else -1
    return text[:end] if end > 0 else text


def _run_ping(command: LaunchCommand, hosts: list[Host], seconds: float) -> dict[int, _PingReport]:
    """Run ping.py with one rank on each host, and return the reports that came in time, by rank."""
    program = [sys.executable, "-m", ping.__name__, str(seconds / 2)]
    one_rank_each = replace(command, hosts=[replace(host, slots=1) for host in hosts])
    deadline, output = time.monotonic() + seconds * (1 + len(hosts) / 100), b""
    with one_rank_each.start(len(hosts), program) as process:
        assert process.stdout and process.stderr
        pipes, report_end = [process.stdout, process.stderr], b"]}"
        while pipes and output.count(report_end) < len(hosts) and time.monotonic() < deadline:
            for pipe in select.select(pipes, [], [], 0.2)[0]:
                if not (chunk := os.read(pipe.fileno(), 1 << 16)):
                    pipes.remove(pipe)
                elif pipe is process.stdout:
                    output += chunk
    reports = {}
    for text in output.decode(errors="replace").split(ping.REPORT_MARK)[1:]:
        with suppress(ValueError):
            report = json.JSONDecoder().raw_decode(text)[0]
            reports[report["rank"]] = report
    return reports


def _connected_hosts(
    hosts: Sequence[Host], reports: dict[int, _PingReport]
) -> tuple[list[Host], list[Finding]]:
    """Return hosts that all reach each other, and the hosts or groups that are cut off."""
    names = [reports[rank]["host"] for rank in range(len(hosts))]  # not always in the hosts' order
    is_cut = np.zeros((len(hosts), len(hosts)), bool)
    for rank, report in reports.items():
        is_cut[rank, report["unheard"]] = is_cut[report["unheard"], rank] = True
    found = find_causes(is_cut, ~is_cut & ~np.eye(len(hosts), dtype=bool))
    findings = []
    remedy = "If MPI chose the wrong network, name the right one in --mpi-args"
    failure = partial(_unreachable, remedy=remedy)
    for node in found.nodes:
        name, problem = names[node], f"cannot reach {counted(is_cut[node].sum(), 'other host')}"
        message = f"{name} (it starts, but {problem})"
        findings.append(failure(message, hosts=(name,), drains=True, headline=f"{name} {problem}"))
    for sides in found.cuts_and_links():
        lists = [fold_hosts(names[member] for member in side) for side in sides]
        members = tuple(names[member] for side in sides for member in side)
        message = f"{' '.join(lists)} (they cannot reach each other)"
        headline = f"{' and '.join(lists)} cannot reach each other"
        findings.append(failure(message, hosts=members, headline=headline))
    # Drop the host with the most cut links, or the last of several such, until none is left.
    kept = np.ones(len(hosts), bool)
    while (cut_links := is_cut[kept].sum(axis=0) * kept).any():
        kept[len(hosts) - 1 - cut_links[::-1].argmax()] = False
    by_name = {host.name: host for host in hosts}
    by_rank = [by_name.get(name, host) for name, host in zip(names, hosts, strict=True)]
    dropped = {host for host, is_kept in zip(by_rank, kept, strict=True) if not is_kept}
    return [host for host in hosts if host not in dropped], findings
