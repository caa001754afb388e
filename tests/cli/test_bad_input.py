import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import typer

from kvbaton.cli import installation
from kvbaton.cli.main import app
from kvbaton.errors import KvbatonError

MANIFEST = "apiVersion: kvbaton.io/v1alpha1\nkind: ModelDeployment\nspec:\n  model: a/b\n"


@pytest.fixture
def refusal(kvbaton, stand_ins):
    """The one line that a command ends with, having started no engine."""

    def run(*args, **env):
        line = kvbaton(*args, **stand_ins.env(), **env).error()
        assert not stand_ins.started()
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prefill-tp", 2], "prefill TP 2 does not fit the 9 attention heads"),
        (["--decode", 0], "decode.replicas is 0: it must be greater than or equal to 1"),
        (["--codec", "fp8"], "'c8'"),
        (["--connector", "upstream", "--", "--disable-log-stats"], "remove --disable-log-stats"),
        (["--max-model-len", 64], "vLLM's flags go after `--`"),
        (["--", "-tp", 3], "--prefill-tp"),
        (["--decode-pp", 0], "decode.pipelineParallel is 0"),
        (["--", "-dcp", 3], "set kvTransfer.connector to upstream"),
        (["--hidden-states-layers", "1"], "go together"),
        (["--hidden-states-layers", "1,x", "--hidden-states-folder", "a"], "'x': it must be a whole number"),
        (["--hidden-states-layers", "1", "--hidden-states-folder", "/proc/a"], "cannot write hidden states"),
        (["--", "-sc.method=eagle", "-sc.model=."], "the draft model: . has no config.json"),
        (["--api-key", ""], "the API key is empty"),
        (["--host", "192.0.2.1"], "'192.0.2.1' is not an address of this machine"),
        (["-f", "chat.yaml"], "-f describes the whole deployment: set spec.model in chat.yaml"),
    ],
)
def test_a_bad_flag_ends_serve_in_one_line(refusal, model, flags, message):
    assert message in refusal("serve", model, "--port", 0, *flags)


def test_a_command_that_runs_no_vllm_does_not_offer_its_flags(refusal):
    assert refusal("bench", "--dataset-name", "random").endswith("--dataset-name (see --help)\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["serve"], "no model given"),
        (["serve", "-f", "absent.yaml"], "cannot read absent.yaml (No such file or directory)"),
        (["serve", "./absent/[b]", "--port", 0], "./absent/[b] is neither a folder nor a Hugging Face model"),
        (["serve", ".", "--port", 0], ". has no config.json"),
        (["prefill", "a/b", "--host", "0.0.0.0", "--port", 0], "set VLLM_HOST_IP"),
        (["decode", "a/b", "--port", 0, "--interface", "eth99"], "there is no interface 'eth99' here"),
        (["decode", "a/b", "--port", 0, "--accelerator", "cuda"], "this vLLM is built for cpu"),
        (["decode", "a/b", "--tp", 2, "--nodes", 2], "give every node --leader"),
        (["decode", "a/b", "--tp", 2, "--nodes", 2, "--leader", "localhost:1"], "with no port"),
        (["decode", "a/b", "--node-rank", 1], "--node-rank is 1 and --nodes is 1"),
        (["decode", "a/b", "--tp", 2, "--nodes", 2, "--leader", "a", "--port", 65530], "takes 8 ports"),
        (["decode", "a/b", "--tp", 2, "--nodes", 2, "--leader", "a", "--port", 0], "each other on port 0"),
        (["router", "--decode", "127.0.0.1:1"], "add --prefill URL"),
        (["router", "--split", "never", "--decode", "127.0.0.1:1,127.0.0.1:2"], "is not a worker's URL"),
        (["router", "--decode", "127.0.0.1:1", "--split", "auto"], "add --prefill URL"),
        (["serve", "a/b", "--api-key-file", "absent"], "the API key file absent cannot be read"),
        (["router"], "add --decode URL, or --discover"),
        (["router", "--discover", "chat"], "--discover and --namespace go together"),
        (["router", "--discover", "a,b=c", "--namespace", "n"], "--discover is 'a,b=c'"),
        (["router", "--discover", "chat", "--namespace", "../n"], "--namespace is '../n'"),
        (["router", "--discover", "chat", "--namespace", "n", "--decode", "127.0.0.1:1"], "drop it"),
        (["router", "--discover", "chat", "--namespace", "n", "--control-port", 8000], "as is --port"),
    ],
)
def test_a_bad_command_ends_in_one_line(refusal, args, message):
    assert message in refusal(*args)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  prefil: {}", "chat.yaml: spec.prefil is not a field: did you mean prefill?"),
        ("  accelerator: ascend", "accelerator is ascend, but this vLLM is built for cpu"),
    ],
)
def test_a_bad_manifest_ends_in_one_line(refusal, tmp_path, line, message):
    (tmp_path / "chat.yaml").write_text(MANIFEST + line)
    assert message in refusal("serve", "-f", tmp_path / "chat.yaml", "--port", 0)


def test_a_broken_config_is_named(refusal, model):
    (model / "config.json").write_text("{")
    assert f"cannot read {model}/config.json" in refusal("decode", model, "--port", 0)


@pytest.mark.parametrize(
    "args", [["serve", "a/b"], ["decode", "a/b"], ["router", "--split=never", "--decode=127.0.0.1:1"]]
)
def test_a_busy_port_is_named(refusal, args):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} is in use" in refusal(*args, "--port", port)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/")[2]
        self.send_response({"gated": 401, "unknown": 404, "barred": 403}[name])
        self.send_header("X-Error-Code", {"gated": "GatedRepo", "unknown": "RepoNotFound"}.get(name, ""))
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "offline", "message"),
    [
        ("unknown", None, "a/unknown is neither a folder nor a model on the hub: check its spelling"),
        ("gated", None, "a/gated is gated: accept its terms"),
        ("barred", None, "the hub answered 403 for a/barred"),
        ("unknown", "1", "a/unknown is not downloaded and HF_HUB_OFFLINE is set"),
    ],
)
def test_a_model_that_the_hub_will_not_give_is_explained(refusal, hub, tmp_path, name, offline, message):
    env = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline, "HF_TOKEN": None}
    assert message in refusal("serve", f"a/{name}", "--port", 0, **env)


def test_a_missing_extra_is_named(kvbaton, model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mooncake'] = None")
    line = kvbaton("serve", model, "--port", 0, PYTHONPATH=str(tmp_path)).error()
    assert "engines need mooncake: install kvbaton with its [cpu] extra" in line


def test_a_missing_library_is_named_with_its_package(monkeypatch):
    monkeypatch.setitem(installation.SYSTEM_LIBRARIES, "libabsent.so.1", ("libabsent1", "absent-libs"))
    with pytest.raises(KvbatonError, match=r"needs libabsent\.so\.1: run `apt-get install libabsent1`"):
        installation.check_installation()


def test_a_full_disk_is_one_line(tmp_path):
    (tmp_path / "chat.yaml").write_text(f"{MANIFEST}metadata: {{name: chat}}\n")
    with open("/dev/full", "w") as full:
        argv = [sys.executable, "-m", "kvbaton", "render", "-f", tmp_path / "chat.yaml"]
        done = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.stderr == "kvbaton: error: cannot write to standard output: No space left on device\n"
    assert done.returncode == 1


_EVERY_HELP = """
import sys, typer
from kvbaton.cli.main import app
for name in ("", *typer.main.get_command(app).commands):
    app([*name.split(), "--help"], prog_name="kvbaton", standalone_mode=False)
print("engines:", [name for name in ("torch", "vllm") if name in sys.modules])
"""


def test_every_help_gives_an_example_in_plain_text_and_imports_no_engine():
    shown = subprocess.check_output([sys.executable, "-c", _EVERY_HELP], text=True)
    names = ("", *typer.main.get_command(app).commands)
    for name, page in zip(names, shown.split("Usage: ")[1:], strict=True):
        assert f"Example: kvbaton {name}" in page
    assert "\x1b" not in shown
    assert shown.endswith("engines: []\n")
