"""Every benchmark in turn, each in a process of its own. One that fails does not stop the rest."""

import subprocess
import sys

failed = False
for name in (
    "kernels",
    "link",
    "staging",
    "attention",
    "attention_residuals",
    "decode_step",
    "serving",
    "relay",
    "overload",
    "agreement",
    "placement",
    "policies",
    "autoscaling",
    "affinity",
    "split",
    "fidelity",
    "planning",
    "startup",
    "accuracy",
):
    print(f"\n== python -m benchmarks.{name}", flush=True)
    failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode != 0
sys.exit(failed)
