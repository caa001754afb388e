"""Makes broken packages look absent, which vLLM copes with.

Python runs this at start-up when its folder is on PYTHONPATH. That reaches every process of an engine,
even the one that inspects the model, which imports these packages before it loads any plugin.
"""

import os
import sys

for _name in os.environ.get("KVBATON_HIDDEN_MODULES", "").split():
    sys.modules[_name] = None  # type: ignore[assignment]
