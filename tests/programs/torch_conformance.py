"""Runs PyTorch's own DistributedTest on Gloo and on our backend, and compares the outcomes.

It exits 1 if our backend fails a test, or skips one that Gloo passes. The only failures that are
excused are those in which torch refuses a call because the backend's name is not "gloo".
"""

import argparse
import logging
import multiprocessing
import os
import sys
import unittest
from collections import Counter
from importlib import import_module

from allreduce_bench.comm.torch.process_group import NAME

REFUSED_BY_NAME = "is only implemented for GLOO backend"
PASSED, SKIPPED, REFUSED, FAILED = "passed", "skipped", "refused by torch by name", "failed"


def load_tests_for(ranks):
    """torch picks its tests from the environment as they are imported. We take all of Gloo's."""
    os.environ.update(
        BACKEND="gloo", WORLD_SIZE=str(ranks), INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo"
    )
    suite = import_module("torch.testing._internal.distributed.distributed_test")
    logging.getLogger("torch.testing._internal.common_distributed").setLevel(logging.WARNING)

    class Conformance(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        backend = "gloo"

        def setUp(self):
            super().setUp()
            suite.BACKEND = os.environ["BACKEND"] = self.backend
            suite.INIT_METHOD = os.environ["INIT_METHOD"]
            # Forked ranks need not import torch again, which takes longer than most of the tests.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, name, pipe):
            # These make a model only for backends that they know. The group is already made.
            if name.startswith("test_accumulate_gradients_no_sync"):
                suite.BACKEND = "gloo"
            super().run_test(name, pipe)

    return Conformance


def outcome_of(tests, name, backend):
    tests.backend, result = backend, unittest.TestResult()
    unittest.TestSuite([tests(name)]).run(result)
    reports = [report for _, report in result.errors + result.failures]
    if not reports:
        return SKIPPED if result.skipped else PASSED
    if all(REFUSED_BY_NAME in report for report in reports):
        return REFUSED
    print(*reports, file=sys.stderr)
    return FAILED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3, help="some tests need 4, and some need 8")
    parser.add_argument("names", nargs="*", help="the tests to run; the default is all of them")
    arguments = parser.parse_args()
    tests = load_tests_for(arguments.ranks)
    counts, faults = {"gloo": Counter(), NAME: Counter()}, []
    for name in arguments.names or unittest.defaultTestLoader.getTestCaseNames(tests):
        gloo, ours = (outcome_of(tests, name, backend) for backend in counts)
        counts["gloo"][gloo] += 1
        counts[NAME][ours] += 1
        if {gloo, ours} != {SKIPPED}:
            print(f"{name}: gloo {gloo}, {NAME} {ours}", flush=True)
        if ours == FAILED or (gloo, ours) == (PASSED, SKIPPED):
            faults.append(name)
    for backend, count in counts.items():
        shown = (f"{count[outcome]} {outcome}" for outcome in (PASSED, FAILED, REFUSED, SKIPPED))
        print(f"{backend}: {', '.join(shown)}")
    if faults:
        sys.exit(f"{NAME} must pass these tests, and did not: {', '.join(faults)}")
    if not counts[NAME][PASSED]:
        sys.exit(f"{NAME} passed no test, so nothing was checked")


if __name__ == "__main__":
    main()
