"""`python -m allreduce_bench` whose `accept` sends less, as the test hosts' links are slow."""

import sys
from unittest.mock import patch

from allreduce_bench.accept import burn_in, checks, hosts
from allreduce_bench.accept.command import Accept
from allreduce_bench.cli.main import main
from allreduce_bench.measure.links import meters, survey
from allreduce_bench.units import MIB

if __name__ == "__main__":
    with (
        patch.object(Accept, "command", (__spec__.name, "accept")),  # for the ranks too
        patch.object(survey, "DEFAULT_LINK_BYTES", 2 * MIB),
        patch.object(meters, "_CONNECT_SECONDS", 1),
        patch.object(checks, "_SWEEP_SIZES", [4, 2 * MIB]),
        patch.object(hosts, "_MIN_ALLREDUCE_BYTES", {"cpu": MIB}),
        patch.object(burn_in, "_ROUND_SECONDS", 0.4),
    ):
        sys.exit(main(sys.argv[1:]))
