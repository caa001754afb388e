"""Every benchmark in turn, each in a process of its own."""

import subprocess
import sys

for name in ("kernels", "link", "accuracy", "handover", "startup"):
    print(f"\n== python -m benchmarks.{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
