"""The benchmarks of whole fleets."""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks import gaps, goodput, handover, network

PARTS = {
    "handover": handover.measure,
    "gaps": gaps.measure,
    "goodput": goodput.measure,
    "losses": goodput.measure_losses,
    "fp8": handover.measure_fp8,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--output", type=Path, default=Path("build/benchmarks"), help="for every sample, as JSON"
    )
    args = parser.parse_args()
    network.isolate()
    sys.stdout.reconfigure(line_buffering=True)
    args.output.mkdir(parents=True, exist_ok=True)
    for part in args.only:
        print(f"-- {part}")
        began, results = time.monotonic(), {}
        for name, result in PARTS[part]():
            results[name] = result
            (args.output / f"{part}.json").write_text(json.dumps(results))
        print(f"That took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
