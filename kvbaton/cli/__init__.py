"""The commands, and the local supervisor behind `serve`. Imports neither torch nor vLLM."""

import os
import signal
import sys

# The kernel drops a signal that a container's first process has no handler for. Without this, a pod that is
# deleted before its command has set its own would sit out its whole grace period.
if os.getpid() == 1:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
