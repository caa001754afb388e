"""What a worker says that it cannot resume. `tests/router/test_decode_only.py` has real engines."""

import asyncio
from types import SimpleNamespace

import pytest

from kvbaton.protocol.resume import Resume

PROMPT = {"type": "token", "prompt_token_ids": [1, 2]}
MODEL = SimpleNamespace(logits_processors=None, max_model_len=100, get_vocab_size=lambda: 10)
CONFIG = SimpleNamespace(model_config=MODEL, watermark_config=None)


def checked(prompts=(PROMPT,), sampling=None, runs_whole=True, **asked):
    from vllm import SamplingParams

    from kvbaton.engine.resume import Leg

    fields = {"stream": True, "kv_transfer_params": None, "use_beam_search": False, "echo": False}
    leg = Leg(Resume([], runs_whole=runs_whole), SimpleNamespace(**fields | asked))
    for prompt in prompts:
        leg.check(prompt, SamplingParams(**sampling or {}), CONFIG)
    return leg


def first_mark(leg):
    async def one_event():
        yield "data: {}\n\n"

    async def relayed():
        return [event async for event in leg.events(one_event())]

    (event,) = asyncio.run(relayed())
    return event.removeprefix("data: {}\n:kvbaton ").removesuffix("\n\n")


@pytest.mark.parametrize(
    ("asked", "mark"),
    [
        ({"echo": True, "sampling": {"temperature": 1, "repetition_penalty": 2}}, ""),
        ({"echo": True, "messages": []}, "!`echo` in a chat"),
        ({"use_beam_search": True, "prompts": []}, "!beam search"),
        ({"prompts": [PROMPT | {"type": "multimodal"}]}, "!media"),
        ({"prompts": [PROMPT, PROMPT]}, "!several prompts"),
        ({"sampling": {"n": 2}}, "!several choices"),
        ({"sampling": {"prompt_logprobs": 0}}, "!the prompt's logprobs"),
        ({"sampling": {"presence_penalty": 1}}, "!`presence_penalty`"),
    ],
)
def test_the_first_mark_names_what_rules_out_a_resume(asked, mark):
    assert first_mark(checked(**asked)) == mark


@pytest.mark.parametrize("leg", ["do_remote_decode", "do_remote_prefill"])
def test_only_a_leg_in_a_fleet_that_cannot_always_prefill_refuses_one_token(leg):
    from vllm.exceptions import VLLMValidationError

    one = [PROMPT | {"prompt_token_ids": [1]}]
    checked(one, runs_whole=False)
    checked(one, kv_transfer_params={leg: True})
    with pytest.raises(VLLMValidationError, match="one token"):
        checked(one, runs_whole=False, kv_transfer_params={leg: True})


def test_a_deterministic_worker_resumes_only_what_has_no_numbers_to_keep(monkeypatch):
    monkeypatch.setenv("KVBATON_DETERMINISTIC", "1")
    assert "`deterministic`" in first_mark(checked(sampling={"temperature": 0}))
    assert first_mark(checked(sampling={"temperature": 1})) == ""
