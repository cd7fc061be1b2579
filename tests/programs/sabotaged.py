"""model_bench with one thing broken, named by the first argument."""

import sys

from model_bench.cli import Train, main

FAULT, run = sys.argv.pop(1), Train.run


def broken_run(job, launch):
    from model_bench.keras.exchange.host import HostExchange
    from model_bench.keras.strategies.base import Strategy

    if FAULT == "no-broadcast":
        Strategy.synchronise = lambda strategy: None
    else:
        HostExchange.sum = lambda exchange, packed: packed
    return run(job, launch)


Train.run = broken_run
sys.exit(main())
