"""Which hosts answer, and which of those can reach each other."""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from allreduce_bench.accept import ping
from allreduce_bench.analysis.links.causes import explain
from allreduce_bench.job.hostfile import Host
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.units import counted

PATIENCE_SECONDS = 20.0
_AT_ONCE = 32
_PROBE = (sys.executable, "-c", "import allreduce_bench")


def reachable(launch_command: LaunchCommand, seconds: float) -> tuple[list[Host], list[Finding]]:
    """The hosts to go on with, and a finding for each that is left out."""
    hosts, findings = list(launch_command.hosts), list[Finding]()
    reports = _ping(launch_command, hosts, seconds)
    if len(reports) < len(hosts):  # one host that is down keeps all from starting
        hosts, findings = _answering(launch_command, seconds)
        if len(hosts) < 2:
            return hosts, findings
        reports = _ping(launch_command, hosts, seconds)
    if len(reports) < len(hosts):
        message = "each host answers alone, but MPI does not start on them together"
        remedy = "Check the firewalls between them, and run `doctor` for MPI's own words"
        return [], [*findings, Finding("reach", "unknown", message, remedy=remedy)]
    hosts, apart = _connected(hosts, reports)
    return hosts, [*findings, *apart]


def _answering(launch_command: LaunchCommand, seconds: float) -> tuple[list[Host], list[Finding]]:
    def why_not(host: Host) -> str | None:
        with replace(launch_command, hosts=[host]).started(1, _PROBE) as process:
            try:
                _, said = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                return f"no answer in {seconds:g} s"
        lines = (line.strip() for line in said.decode(errors="replace").splitlines())
        words = [line for line in lines if line.strip("-")] or ["it gave no reason"]
        is_python = words[0].startswith("Traceback")
        return f"it did not start: {words[-1 if is_python else 0]}" if process.returncode else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        problems = dict(
            zip(launch_command.hosts, pool.map(why_not, launch_command.hosts), strict=True)
        )
    lost = {host.name: problem for host, problem in problems.items() if problem}
    answering = [host for host, problem in problems.items() if not problem]
    # If no other host answers, the fault is as likely to be this one's, or its ssh's.
    is_theirs = len(answering) > 1 or len(lost) == len(answering) == 1
    remedy = None if is_theirs else "No other host answers, so check this one's network and ssh"
    headline = f"{fold_hosts(lost)} did not answer, and could not be measured"
    return answering, [
        Finding(
            "reach",
            "fail",
            f"{name} ({problem})",
            kind="NOT MEASURED",
            remedy=remedy,
            hosts=(name,),
            drains=is_theirs,
            headline=headline,
        )
        for name, problem in lost.items()
    ]


def _ping(
    launch_command: LaunchCommand, hosts: Sequence[Host], seconds: float
) -> dict[int, dict[str, Any]]:
    """By rank, the reports that came in time from one rank on each host."""
    program = [sys.executable, "-m", ping.__name__, str(seconds / 2)]
    one_each = replace(launch_command, hosts=[replace(host, slots=1) for host in hosts])
    deadline, output = time.monotonic() + seconds * (1 + len(hosts) / 100), b""
    with one_each.started(len(hosts), program) as process:
        assert process.stdout and process.stderr
        pipes = [process.stdout, process.stderr]
        while pipes and output.count(b"]}") < len(hosts) and time.monotonic() < deadline:
            for pipe in select.select(pipes, [], [], 0.2)[0]:
                if not (chunk := os.read(pipe.fileno(), 1 << 16)):
                    pipes.remove(pipe)
                elif pipe is process.stdout:
                    output += chunk
    reports = {}
    for text in output.decode(errors="replace").split(ping.MARK)[1:]:
        with suppress(ValueError):
            report = json.JSONDecoder().raw_decode(text)[0]
            reports[report["rank"]] = report
    return reports


def _connected(
    hosts: Sequence[Host], reports: dict[int, dict[str, Any]]
) -> tuple[list[Host], list[Finding]]:
    apart = np.zeros((len(hosts), len(hosts)), bool)
    for rank, report in reports.items():
        apart[rank, report["unheard"]] = apart[report["unheard"], rank] = True
    found = explain(apart, ~apart & ~np.eye(len(hosts), dtype=bool))
    names = [reports[rank]["host"] for rank in range(len(hosts))]
    findings = []
    for node in found.nodes:
        problem = f"cannot reach {counted(apart[node].sum(), 'other host')}"
        finding = _unreached(f"{names[node]} (it starts, but {problem})", [names[node]])
        findings.append(replace(finding, drains=True, headline=f"{names[node]} {problem}"))
    for sides in found.sides():
        lists = [fold_hosts(names[member] for member in side) for side in sides]
        members = [names[member] for side in sides for member in side]
        finding = _unreached(f"{' '.join(lists)} (they cannot reach each other)", members)
        findings.append(replace(finding, headline=f"{' and '.join(lists)} cannot reach each other"))
    kept = np.ones(len(hosts), bool)
    while (trouble := apart[kept].sum(axis=0) * kept).any():
        kept[len(hosts) - 1 - trouble[::-1].argmax()] = False
    return [host for host, is_kept in zip(hosts, kept, strict=True) if is_kept], findings


def _unreached(text: str, hosts: Sequence[str]) -> Finding:
    remedy = "If MPI chose the wrong network, name the right one in --mpi-args"
    return Finding("reach", "fail", text, kind="NOT MEASURED", remedy=remedy, hosts=tuple(hosts))
