import json

import pytest

from kvbaton.protocol.transfer import DecodeParams, PrefillParams
from kvbaton.router.formats import body, legs
from kvbaton.router.formats.legs import CHAT_PATH, COMPLETIONS_PATH


def request(fields, path=COMPLETIONS_PATH):
    return legs.Request(path, body.parse(json.dumps(fields).encode()), {})


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_tokens": None},
        {"max_completion_tokens": 9, "max_tokens": 3, "min_tokens": 5},
        {"stream": True, "stream_options": {"include_usage": True}},
    ],
)
def test_prefill_makes_one_unstreamed_token_and_decode_gets_the_clients_limits(limits):
    prompt = {"messages": [], "tools": [{}], "response_format": {"type": "json_object"}, "cache_salt": "s"}
    asked = request(prompt | limits, CHAT_PATH)

    prefill = json.loads(legs.prefill_leg(asked, PrefillParams("id")))
    assert prefill.pop("kv_transfer_params") == {
        "transfer_id": "id",
        "collector": "",
        "do_remote_decode": True,
    }
    assert prefill == prompt | {"max_tokens": 1}

    decode = json.loads(legs.decode_leg(asked, DecodeParams("id", "tcp://127.0.0.1:1", "boot", "c8")))
    assert decode.pop("kv_transfer_params")["do_remote_prefill"] is True
    assert list(decode.items()) == list((prompt | limits).items())


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "[a], [b]"},
        {"prompt": [1, 2, 3]},
        {"prompt": ["one"]},
        {"prompt": [[1, 2, 3]]},
        {"n": 1, "best_of": None, "use_beam_search": False, "prompt_logprobs": None},
        {"logprobs": 5},
        {"echo": True},
        {"echo": False, "logprobs": 1},
        {"truncate_prompt_tokens": 100},
    ],
    ids=str,
)
def test_one_prompt_with_one_choice_is_split(fields):
    assert legs.unsplittable(request(fields)) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"n": "2"},
        {"best_of": 3},
        {"use_beam_search": "yes"},
        {"prompt": ["one", "two"]},
        {"prompt": [[1], [2]]},
        {"prompt_logprobs": 0},
        {"prompt_embeds": "AAAA"},
        {"echo": True, "logprobs": 0},
        {"echo": "true", "max_tokens": 0},
        {"truncate_prompt_tokens": -1},
        {"truncate_prompt_tokens": "-1"},
    ],
    ids=str,
)
def test_what_one_handover_cannot_serve_is_named(fields):
    assert legs.unsplittable(request(fields)) == next(iter(fields))


def test_any_echo_in_chat_needs_prompt_logprobs():
    assert legs.unsplittable(request({"echo": True}, CHAT_PATH)) == "echo"


def test_a_number_out_of_range_is_left_for_an_engine_to_judge():
    assert legs.unsplittable(legs.Request(CHAT_PATH, body.parse(b'{"n": 1e999}'), {})) == "n"
