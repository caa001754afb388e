"""The answers that a real API server cannot be made to give on demand. `tests/cluster` has the others."""

import asyncio
import json
import subprocess
import time

import pytest
from aiohttp import web

from kvbaton.router.workers import mirror, roster
from tests.router.process import command, environment
from tests.router.rig import eventually


class Api:
    """Lists `names`. Each watch gets the next answer in `script`, and after those, silence."""

    def __init__(self, token_file):
        self.token_file = token_file
        self.names, self.script, self.lists = ["a"], [], []
        self.token = "first"

    async def get(self, request):
        if request.headers["authorization"].split()[1] != self.token:
            return web.json_response({"code": 401, "message": "Unauthorized"}, status=401)
        if "watch" not in request.query:
            self.lists.append(time.monotonic())
            items = [{"metadata": {"name": name}} for name in self.names]
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": items})
        assert request.query["resourceVersion"] == "7"
        return self.script.pop(0) if self.script else await asyncio.Future()


@pytest.fixture
def api(loop, tmp_path, monkeypatch):
    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    api = Api(tmp_path / "token")
    api.token_file.write_text(api.token)
    app = web.Application()
    app.router.add_get("/things", api.get)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    run(runner.setup()).result()
    run(web.TCPSite(runner, "127.0.0.1", 0).start()).result()
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}],
        "users": [{"name": "test", "user": {"tokenFile": str(api.token_file)}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(mirror, "RETRY_SECONDS", (0.05, 0.4))

    api.views, tasks = [], []
    copy = mirror.Mirror(roster.Object, "/things", "a=b", lambda: api.views.append([*copy.objects]))
    api.follow = lambda: tasks.append(run(copy.run()))
    yield api
    for task in tasks:
        task.cancel()
    run(runner.cleanup()).result()


def events(*pairs):
    lines = (json.dumps({"type": kind, "object": item}) + "\n" for kind, item in pairs)
    return web.Response(text="".join(lines))


def test_an_expired_watch_is_followed_by_a_list_and_by_no_warning(api, caplog):
    changes = ("ADDED", {"metadata": {"name": "b"}}), ("DELETED", {"metadata": {"name": "a"}})
    api.script = [events(*changes, ("ERROR", {"code": 410, "message": "too old resource version"}))]
    api.follow()
    eventually(lambda: api.views == [["a"], ["a", "b"], ["b"], ["a"]])
    assert caplog.text == ""


def test_a_server_that_asks_for_a_pause_gets_it(api):
    api.script = [web.Response(status=429, text="Too many requests", headers={"Retry-After": "1"})]
    api.follow()
    eventually(lambda: len(api.lists) == 2)
    assert api.lists[1] - api.lists[0] >= 0.99


@pytest.mark.parametrize("answer", [{"status": 500}, {"text": "<html>\n"}, {}], ids=["500", "page", "empty"])
def test_watches_that_end_at_once_are_repeated_ever_more_slowly(api, caplog, answer):
    api.script = [web.Response(**answer) for _ in range(4)]
    api.follow()
    eventually(lambda: len(api.lists) == 5)
    assert api.lists[4] - api.lists[3] >= 0.19
    assert ("the last view stays in use" in caplog.text) == bool(answer)


def test_a_rotated_token_is_read_again(api, caplog):
    api.token = "second"
    api.follow()
    eventually(lambda: "answered 401" in caplog.text)
    api.token_file.write_text("second")
    eventually(lambda: api.views == [["a"]])


def test_the_command_says_so_when_it_has_no_credentials(tmp_path):
    env = environment(KUBECONFIG=str(tmp_path / "absent"))
    flags = "--discover", "chat", "--namespace", "default"
    done = subprocess.run(command(*flags), env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("kvbaton: error: no credentials for Kubernetes")
    assert "Traceback" not in done.stderr
