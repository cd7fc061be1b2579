"""Makes the modules named in HIDDEN_MODULES impossible to find, as on a machine without them."""

import os
from importlib.machinery import PathFinder

HIDDEN = os.environ.get("HIDDEN_MODULES", "").split()
find_spec = PathFinder.find_spec
PathFinder.find_spec = classmethod(
    lambda _, name, *rest: None if name in HIDDEN else find_spec(name, *rest)
)
