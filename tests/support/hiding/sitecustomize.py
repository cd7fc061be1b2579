"""Makes the modules named in HIDDEN_MODULES fail to import, as on a machine without them."""

import os
import sys

sys.modules.update(dict.fromkeys(os.environ.get("HIDDEN_MODULES", "").split()))
