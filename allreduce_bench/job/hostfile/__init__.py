"""Hostfiles in every launcher's and scheduler's dialect."""

from allreduce_bench.job.hostfile.entries import Host
from allreduce_bench.job.hostfile.reading import parse_host_list, parse_hostfile, read_hostfile
from allreduce_bench.job.hostfile.writing import DIALECTS, format_hostfile, warn_of_max_slots

__all__ = [
    "DIALECTS",
    "Host",
    "format_hostfile",
    "parse_host_list",
    "parse_hostfile",
    "read_hostfile",
    "warn_of_max_slots",
]
