"""`kvbaton serve` until it prints its URL, probe included, against two plain servers started together."""

import statistics
import time

from benchmarks import servers

ROUNDS = 3


def ours() -> float:
    port, began = servers.free_port(), time.perf_counter()
    with servers.server([*servers.KVBATON, "serve", servers.MODEL, "--port", str(port)], port) as serve:
        serve.wait("/ready")
        while "curl " not in serve.log.read_text():
            assert serve.process.poll() is None, serve.log.read_text()
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        serve.process.terminate()
        serve.process.wait()
    return seconds


def plain() -> float:
    began = time.perf_counter()
    with servers.engine("plain", "prefill") as first, servers.engine("plain", "decode") as second:
        first.wait()
        second.wait()
        return time.perf_counter() - began


def main() -> None:
    ours()  # fills the caches that only a first start pays for
    ratios = []
    for _ in range(ROUNDS):
        theirs, mine = plain(), ours()
        ratios.append(mine / theirs)
        print(f"two plain servers {theirs:.1f} s, kvbaton serve {mine:.1f} s", flush=True)
    print(f"Start: {statistics.median(ratios):.2f} of two plain servers")


if __name__ == "__main__":
    main()
