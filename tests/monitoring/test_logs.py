"""What a real fleet logs in JSON."""

import json

import pytest

from tests.cli.commands import eventually

pytestmark = pytest.mark.engine

PARTS = ("router", "prefill-0", "decode-0")


def lines(fleet, name):
    if name == "serve":
        text = fleet.serve.out + fleet.serve.err
    else:
        (path,) = fleet.folder.glob(f"kvbaton-*/{name}.log")
        text = path.read_text()
    # The last line may be half written.
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.fixture(scope="module")
def ids(fleet):
    """Of requests that every part has logged."""
    ids = fleet.converse("client:a")
    eventually(lambda: all(ids[-1] in str(lines(fleet, name)) for name in PARTS), seconds=30)
    return ids


@pytest.mark.parametrize("name", ["serve", *PARTS])
def test_every_line_is_json_with_no_key_or_prompt(fleet, ids, name):
    found = lines(fleet, name)
    assert {tuple(line)[:4] for line in found} == {("time", "level", "logger", "message")}
    assert not [line for line in found if fleet.private in str(line)]


@pytest.mark.parametrize("name", PARTS)
def test_one_id_follows_a_request_through_every_part(fleet, ids, name):
    assert {line.get("request_id") for line in lines(fleet, name) if "client:a" in str(line)} == set(ids)


def test_each_kind_of_an_engines_output_is_recognized(fleet):
    assert {"vllm", "uvicorn", "native"} <= {line["logger"] for line in lines(fleet, "decode-0")}


def test_the_router_says_how_each_request_ended(fleet, ids):
    ended = [line for line in lines(fleet, "router") if line.get("request_id") in ids]
    said = {(line["message"], line["outcome"], line["route"], line["worker"]) for line in ended}
    assert said == {("Request ended", "served", "split", "decode-0")}
    assert len(ended) == len(ids)
