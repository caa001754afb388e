"""Runs the real `kvbaton` command, and finds every process that it started."""

import contextlib
import os
import re
import subprocess
import sys
import time
import uuid

import httpx
import psutil


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def gone(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


class Command:
    def __init__(self, args, folder, env, under=()):
        self._mark = uuid.uuid4().hex
        self._out, self._err = folder / f"{self._mark}.out", folder / f"{self._mark}.err"
        ours = {"KVBATON_TEST_MARK": self._mark, "TMPDIR": str(folder)}
        # vLLM's processes would otherwise overwrite their environment, and our mark, with their titles.
        env = {**os.environ, **ours, "SPT_NOENV": "1", **env}
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*under, sys.executable, "-m", "kvbaton", *map(str, args)],
                stdout=out,
                stderr=err,
                env={name: value for name, value in env.items() if value is not None},
                cwd=folder,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def expect(self, pattern, seconds=90):
        """Wait for a line of output."""
        return self._await(pattern, self._out, seconds)

    def warned(self, pattern, seconds=90):
        """Wait for a warning."""
        return self._await(f"^kvbaton: warning: {pattern}", self._err, seconds)

    def _await(self, pattern, file, seconds):
        def found():
            return re.search(pattern, file.read_text(), re.M)

        with contextlib.suppress(AssertionError):  # the next one shows the output
            eventually(lambda: self.process.poll() is not None or found(), seconds)
        match = found()
        assert match, self.out + self.err
        return match

    def error(self, seconds=90):
        """Wait for it to fail, and return the one line that it failed with."""
        assert self.process.wait(seconds) > 0
        assert len(self.err.splitlines()) == 1, self.err
        assert self.err.startswith("kvbaton: error: ")
        return self.err

    def state(self):
        """What a worker's control port says, having checked that its probes agree."""
        url = self.expect(r"^Its state: (\S+)/ready")[1]
        assert httpx.get(f"{url}/health").status_code == 200
        answer = httpx.get(f"{url}/ready")
        assert answer.status_code == (200 if answer.json()["state"] == "ready" else 503)
        return answer.json()["state"]

    def reach(self, state, seconds=90):
        eventually(lambda: self.state() == state, seconds)

    def processes(self):
        """Its descendants are known by their environment, so orphans count too."""
        everyone = psutil.process_iter(["environ"])
        return [
            each for each in everyone if (each.info["environ"] or {}).get("KVBATON_TEST_MARK") == self._mark
        ]

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
