"""Runs tune's own check of legal calls for these collectives, and prints each wrong call."""

import sys

from mpi4py import MPI

from allreduce_bench.tune.conformance import wrong_calls

for collective in sys.argv[1:]:
    for call in wrong_calls(MPI.COMM_WORLD, collective, builtin_ops_only=False):
        print(call, flush=True)
sys.stdout.write("checked\n")
