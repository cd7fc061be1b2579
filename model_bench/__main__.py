import sys

from model_bench.cli import main

sys.exit(main())
