import json

import pytest

from tests.router.fake_worker import reply


def said(rig, **fields):
    response = rig.post(json.dumps({"prompt": "Hello"} | fields))
    assert response.status_code == 200
    ours = {name: value for name, value in response.headers.items() if name.startswith("x-kvbaton-")}
    return {name.removeprefix("x-kvbaton-"): value for name, value in ours.items()}


def whole(reason):
    return {"route": "whole", "worker": "decode-0", "reason": reason, "placement": "load"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_names_its_pair_and_codec(start, stream):
    pair = {"route": "split", "prefill": "prefill-0", "worker": "decode-0", "codec": "none"}
    assert said(start(codec="none"), stream=stream) == pair | {"reason": "always", "placement": "load"}


def test_a_reply_says_why_it_ran_whole(start):
    assert said(start(split="never")) == whole("never")
    assert said(start(prefill=0)) == whole("no_pair")
    rig = start()
    assert said(rig, n=2) == whole("unsplittable")
    rig.prefill.habit = reply(500, "out of order")
    assert said(rig) == whole("failed")
