"""Makes the modules named in HIDDEN_MODULES impossible to find, as on a machine without them."""

import gc
import os
import sys
from importlib.machinery import PathFinder

HIDDEN = os.environ.get("HIDDEN_MODULES", "").split()
# Keras does without these, and would spend seconds of each launch importing them.
HIDDEN_FROM_KERAS = ("scipy", "matplotlib")
find_spec = PathFinder.find_spec

# The launchers import a framework too, which leaves the collector nothing to free.
if any(word.endswith(("/torchrun", "/horovodrun")) for word in sys.orig_argv[:2]):
    gc.disable()


def is_importing(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def is_hidden(name):
    if name in HIDDEN_FROM_KERAS and (is_importing("tensorflow") or is_importing("keras")):
        return True
    return name in HIDDEN


PathFinder.find_spec = classmethod(
    lambda _, name, *rest: None if is_hidden(name) else find_spec(name, *rest)
)

if "--multiprocessing-fork" in sys.orig_argv and "RANKS_IMPORT" in os.environ:
    from tests.programs.gpu_check.absent import tolerate_absent_packages

    tolerate_absent_packages()
    __import__(os.environ["RANKS_IMPORT"])  # in the ranks of gpu_check, which starts its own
