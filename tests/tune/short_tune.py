"""`python -m allreduce_bench` whose `tune` times only two of Open MPI's all-reduces, once each."""

import sys
from unittest.mock import patch

from allreduce_bench.cli.main import main
from allreduce_bench.tune import search
from allreduce_bench.tune.libraries.open_mpi import _ALGORITHMS

if __name__ == "__main__":
    two = [one for one in _ALGORITHMS["allreduce"] if one.name in ("ring", "recursive doubling")]
    with patch.dict(_ALGORITHMS, allreduce=two), patch.object(search, "_ROUNDS", 1):
        sys.exit(main(sys.argv[1:]))
