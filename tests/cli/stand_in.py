"""Takes the place of vLLM's server, with a child and a grandchild as a real engine has.

STAND_IN_SCRIPT is JSON. It may tell a role to load for ever, garble the cache, crash at start, or choke on
its first request. The file `script.json` amends it for those that start later. What it says of its load
comes from the file `load.json`, if there is one.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec

from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility, Descriptor
from kvbaton.protocol.routes import (
    DESCRIPTOR_PATH,
    DRAIN_PATH,
    SECRET_HEADER,
    deployment_secret,
    secret_proof,
)
from kvbaton.protocol.transfer import Receipt

parser = argparse.ArgumentParser()
for flag in ("--host", "--port", "--served-model-name", "--kv-transfer-config"):
    parser.add_argument(flag)
parser.add_argument("--headless", action="store_true")
args, _ = parser.parse_known_args()
role = "prefill" if "kv_producer" in args.kv_transfer_config else "decode"
script = json.loads(os.environ["STAND_IN_SCRIPT"])
folder = Path(script["folder"])
with contextlib.suppress(FileNotFoundError):
    script |= json.loads((folder / "script.json").read_text())
boot_id = str(os.getpid())
dying = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self.answer({}, 503 if dying.is_set() else 200)
        elif self.path == "/metrics":
            self.answer(metrics())
        elif self.path == "/v1/models":
            self.answer({"data": [{"id": args.served_model_name}]})
        elif self.headers[SECRET_HEADER] != secret_proof(deployment_secret()):
            self.answer({}, 403)
        elif dying.is_set():
            self.answer({}, 503)
        elif self.path == DESCRIPTOR_PATH:
            shared = Compatibility(PROTOCOL_VERSION, args.served_model_name, "", "", "")
            facts = {
                "node": "",
                "tensor_parallel": 1,
                "transport": "tcp",
                "kernels": "cpu",
                "dtype": "float32",
            }
            sizes = {"block_size": 128, "max_model_len": 512, "vocab_size": 100}
            self.answer(Descriptor(role, boot_id, shared, ("tcp://127.0.0.1:1",), True, **facts, **sizes))
        else:
            self.answer(Receipt(None, 1000, 4000, 0.001, 1.0, 10000.0))

    def do_POST(self):
        if self.path == DRAIN_PATH:
            if self.headers[SECRET_HEADER] == secret_proof(deployment_secret()):
                (folder / "draining").touch()
            self.answer({})
            return
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.answer({}, 200 if script.get("chat", True) or "prompt" in body else 400)
        elif script.get(role) == "choke":
            # As in vLLM, the server answers with an error some time before it exits.
            dying.set()
            self.answer({}, 500)
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        else:
            logprob = -9.0 if script.get(role) == "garble" else -1.0
            top = {f"token_id:{token}": logprob for token in range(body.get("logprobs") or 1)}
            self.answer({"choices": [{"text": f"from {self.path}", "logprobs": {"top_logprobs": [top]}}]})

    def answer(self, value, status=200):
        body = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def metrics():
    load = {"kvbaton_transfers_open": 0, "vllm:generation_tokens_total": 0}
    with contextlib.suppress(FileNotFoundError):
        load |= json.loads((folder / "load.json").read_text())
    values = {name: time.time() if value == "rising" else value for name, value in load.items()}
    return "".join(f'{name}{{engine="0"}} {value}\n' for name, value in values.items() if value is not None)


def lose_peer(*_):
    sys.exit("RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:1")


def crash(*_):
    print("RuntimeError: Engine core initialization failed. See root cause above.")
    sys.exit(f"kvbaton.errors.KvbatonError: the [bold] cache is odd{script.get('detail', '')}: mend it")


signal.signal(signal.SIGUSR1, crash)
signal.signal(signal.SIGUSR2, lose_peer)
signal.signal(signal.SIGALRM, lambda *_: script.update({role: "choke"}))
deaf = "trap '' TERM; " if script.get("deaf") else ""
family = subprocess.Popen(
    ["sh", "-c", f"{deaf}sleep 300 & echo; wait"], stdout=subprocess.PIPE, start_new_session="stray" in script
)
family.stdout.readline()
record = {"pid": os.getpid(), "role": role, "host": args.host, "argv": sys.argv[1:], "env": dict(os.environ)}
(folder / f"{os.getpid()}.part").write_text(json.dumps(record))
(folder / f"{os.getpid()}.part").rename(folder / f"{os.getpid()}.engine")
print("INFO 01-01 00:00:00 [runner.py:1] Starting to load model")

if script.get(role) == "crash":
    crash()
if script.get(role) == "load" or args.headless:
    family.wait()
ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
ThreadingHTTPServer((args.host, int(args.port)), Handler).serve_forever()
