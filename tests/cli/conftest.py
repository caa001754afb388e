import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cli.commands import Command, eventually


@pytest.fixture
def kvbaton():
    """Starts the command with the given words and variables, where None unsets one, `under` a wrapper."""
    commands = []
    # Not under tmp_path, which is too long for the paths of vLLM's Unix sockets.
    with tempfile.TemporaryDirectory() as folder:

        def start(*args, under=(), **env):
            unset = dict.fromkeys(["KVBATON_API_KEY", "KVBATON_SECRET", "VLLM_API_KEY", "VLLM_HOST_IP"])
            commands.append(Command(args, Path(folder), {**unset, **env}, under))
            return commands[-1]

        yield start
        for command in commands:
            command.close()


@pytest.fixture
def model(tmp_path):
    """A model's folder, as far as the checks before loading read it."""
    folder = tmp_path / "it's [red]a $model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"num_attention_heads": 9, "num_key_value_heads": 3}))
    return folder


class StandIns:
    """Puts `stand_in.py` in the place of vLLM's server."""

    def __init__(self, folder):
        self.folder = folder
        for module in ("launchers/api_server/entry.py", "cli/serve.py"):  # a leader's, and a follower's
            path = folder / "vllm/entrypoints" / module
            path.parent.mkdir(parents=True)
            shutil.copy(Path(__file__).with_name("stand_in.py"), path)
        (folder / "vllm/__init__.py").touch()

    def env(self, **script):
        script = json.dumps({"folder": str(self.folder), **script})
        path = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, "STAND_IN_SCRIPT": script}

    def from_now_on(self, **script):
        """Amend the script of those that have yet to start."""
        self._write("script.json", script)

    def report(self, metrics):
        """Set what all of them say at /metrics. A value may be "rising", or None for one that is absent."""
        self._write("load.json", metrics)

    def _write(self, name, value):
        (self.folder / "part").write_text(json.dumps(value))
        (self.folder / "part").rename(self.folder / name)

    def started(self, count=0):
        """The pid, role, argv and env of each, once there are `count`. Decode comes first."""
        eventually(lambda: len(list(self.folder.glob("*.engine"))) >= count)
        records = [json.loads(path.read_text()) for path in self.folder.glob("*.engine")]
        return sorted(records, key=lambda record: (record["role"], record["host"]))


@pytest.fixture
def stand_ins(tmp_path):
    return StandIns(tmp_path / "stand-ins")
