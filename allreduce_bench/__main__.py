import sys

from allreduce_bench.cli.main import main

sys.exit(main())
