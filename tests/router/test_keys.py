"""API keys: the file as people save it, its changes, and what the keys guard."""

import asyncio
import logging
import os

import pytest

from kvbaton.errors import KvbatonError
from kvbaton.router.door import keys as module
from kvbaton.router.door.keys import Keys, read_keys
from kvbaton.router.formats.legs import GENERATION_PATHS
from tests.router.rig import eventually


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "keys"
    path.write_text("first\nsecond\n")
    return path


def admitted(keys, looks=0):
    for _ in range(looks):
        asyncio.run(keys.look())
    tried = ("", "fixed", "first", "second", "thi", "third")
    return [key for key in tried if keys.admit([(b"x-api-key", key.encode())])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(file, encoding, end):
    file.write_bytes(end.join(["# Zoë's team", "", "  sk-a#1= \t", " ", "second"]).encode(encoding))
    assert read_keys(file) == ["sk-a#1=", "second"]


@pytest.mark.parametrize("line", ["Bearer sesame", "sesame # Ann", '"sesame"', "sesamé", "sesame\u200b"])
def test_a_line_that_is_no_key_is_named_and_not_quoted(file, line):
    file.write_text(f"first\n\n{line}\n", encoding="utf-8")
    with pytest.raises(KvbatonError, match=r"line 3 of the API key file .* is not a key") as caught:
        read_keys(file)
    assert "sesam" not in str(caught.value).replace(str(file), "")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "cannot be read .No such file"),
        (lambda path: path.symlink_to(path), "cannot be read"),
        (lambda path: path.touch(), "has no key"),
        (lambda path: path.write_text("\ufeff \n# none yet\n", encoding="utf-8"), "has no key"),
        (lambda path: path.write_text("k\n" * 2**20), "up to 1 MiB"),
        (os.mkdir, "not a plain file"),
        (os.mkfifo, "not a plain file"),
    ],
)
def test_a_file_with_no_keys_to_give_is_an_error_at_start(tmp_path, make, cause):
    make(tmp_path / "keys")
    with pytest.raises(KvbatonError, match=cause):
        Keys("fixed", tmp_path / "keys")


def test_a_file_that_is_being_written_is_not_acted_on(file):
    keys = Keys(None, file)
    for text in ("", "thi", "third\n"):
        file.write_text(text)
        assert admitted(keys, looks=1) == ["first", "second"]
    assert admitted(keys, looks=1) == ["third"]


@pytest.mark.parametrize("fixed", [None, "fixed"])
def test_an_emptied_file_revokes_its_keys_and_opens_nothing(file, fixed):
    keys = Keys(fixed, file)
    file.write_text("")
    assert admitted(keys, looks=2) == [fixed] * bool(fixed)
    assert keys.required
    assert not keys.admit([])


@pytest.mark.parametrize("spoil", [os.remove, lambda path: path.write_text("third\nnot a key\n")])
def test_a_spoiled_file_changes_nothing_and_is_logged_once(file, spoil, caplog):
    keys = Keys(None, file)
    spoil(file)
    assert admitted(keys, looks=5) == ["first", "second"]
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    file.write_text("third")
    assert admitted(keys, looks=2) == ["third"]


def test_keys_guard_all_but_health_readiness_and_metrics(start, file):
    rig = start(api_key="fixed", api_key_file=file)
    del rig.http.headers["authorization"]
    for path in ("/health", "/ready", "/metrics"):
        assert rig.http.get(path).status_code == 200
    for path in (*GENERATION_PATHS, "/tokenize", "/probe", "/fleet", "/v1/models", "/health/", "/nothing"):
        assert {rig.http.request(method, path).status_code for method in ("GET", "POST")} == {401}
    assert rig.post(b"{}", "/v1/messages").json()["error"]["type"] == "authentication_error"

    def status(*headers):
        return rig.http.get("/fleet", headers=headers).status_code

    for value in ("Bearer fixed", "Bearer first", "bearer  second"):
        assert status(("Authorization", value)) == 200
    for value in ("Bearer", "first", "Basic first", "Bearer firs", "Bearer FIRST", b"Bearer \xff"):
        assert status(("Authorization", value)) == 401
    assert status(("X-Api-Key", "first"), ("Authorization", "Bearer another's")) == 200
    assert status(("X-Api-Key", "")) == 401

    assert rig.post(b'{"prompt": "Hi"}', **{"x-api-key": "first", "authorization": "Bearer fixed"}).is_success
    for worker in rig.workers:
        assert not {"first", "Bearer fixed"} & set(worker.calls[0].request.headers.values())


def test_a_running_router_follows_a_secrets_swap_of_links(start, tmp_path, monkeypatch):
    def publish(key):
        """As the kubelet does, with a time and a size that give nothing away."""
        (tmp_path / key).mkdir()
        (tmp_path / key / "keys").write_text(key)
        os.utime(tmp_path / key / "keys", (0, 0))
        (tmp_path / "..data_tmp").symlink_to(key)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    def statuses():
        return [rig.http.get("/fleet", headers={"x-api-key": key}).status_code for key in ("old", "new")]

    monkeypatch.setattr(module, "LOOK_SECONDS", 0.01)
    publish("old")
    (tmp_path / "keys").symlink_to("..data/keys")
    rig = start(api_key_file=tmp_path / "keys")
    assert statuses() == [200, 401]
    publish("new")
    eventually(lambda: statuses() == [401, 200])
