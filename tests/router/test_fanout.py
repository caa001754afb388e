"""Several choices or prompts where no engine runs a request whole. `test_whole_api.py` has real engines."""

import asyncio
import json

import pytest

from kvbaton.router.answering import resume
from kvbaton.router.errors import ApiError
from kvbaton.router.formats import body, legs, merge
from kvbaton.router.workers.prompts import Prompts
from tests.router import fake_worker as fake
from tests.router.fake_worker import DONE, PROMPT_TOKENS, TEXT, WORDS, FakeWorker
from tests.router.rig import eventually
from tests.router.test_exports import exporter, path
from tests.router.test_resume import begun, dying, generating, last_error

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def halves(start, prefill=None, **decode):
    return start(
        [prefill or FakeWorker("prefill", runs_whole=False)],
        [FakeWorker("decode", runs_whole=False, **decode)],
    )


@pytest.fixture
def rig(start):
    return halves(start)


def divided(**fields):
    request = legs.Request(legs.COMPLETIONS_PATH, body.parse(json.dumps(fields).encode()), {})
    return [json.loads(legs.whole(part)) for part in merge.divided(request).requests]


def texts(stream):
    said = {}
    for event in stream.split(b"\n\n")[:-2]:
        for choice in json.loads(event.removeprefix(b"data: "))["choices"]:
            said[choice["index"]] = said.get(choice["index"], "") + choice["text"]
    return said


def test_each_choice_of_each_prompt_has_the_seed_that_vllm_would_give_it():
    assert divided(prompt=["a", "b"], n="2", seed=7) == [
        {"prompt": prompt, "seed": seed} for prompt in "ab" for seed in (7, 8)
    ]
    assert [part["seed"] for part in divided(prompt=[1, 2], n=2, seed=-1)] == [-1, -1]
    assert [part["seed"] for part in divided(prompt="a", n=2, seed=2**63 - 1)] == [2**63 - 1, -(2**63)]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"n": 0}, 400, "at least 1"),
        ({"n": "two"}, 400, "`n` must be an integer"),
        ({"n": 2, "temperature": 0}, 400, "greedy"),
        ({"n": 10**9}, 400, "128 is the most"),
        ({"n": 2, "prompt": ["a"] * 65}, 400, "130 choices"),
        ({"n": 128, "prompt": "a" * 2**20}, 413, "128 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_divided_is_told_why(fields, status, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        divided(**{"prompt": "a"} | fields)
    assert caught.value.status == status


def test_reasoning_tokens_are_summed_and_hits_are_the_first_choices():
    def part(cached, reasoning):
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        usage = fake.usage(4, prompt_tokens_details={"cached_tokens": cached}, **details)
        return json.dumps({"choices": [{"index": 0}], "usage": usage, "metrics": {}}).encode()

    merged = json.loads(merge.whole([part(256, 1), part(0, 2)], 2))
    assert merged == json.loads(part(0, 3)) | {
        "choices": [{"index": 0}, {"index": 1}],
        "usage": json.loads(part(0, 3))["usage"] | fake.usage(8),
        "metrics": None,
    }


def test_each_part_is_a_hand_over_and_the_request_counts_once(rig):
    answer = rig.create(prompt=["a", "b"], n=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate([TEXT] * 4))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2 * PROMPT_TOKENS, 4 * len(WORDS))
    assert len({call.params["transfer_id"] for call in rig.decode.calls}) == 4
    assert (rig.counts("requests"), rig.counts("fallbacks")) == ({"served": 1}, {})


def test_one_part_is_resumed_while_the_others_go_on(rig):
    rig.decode.script, rig.decode.habit = [generating(), dying(2)], generating()
    stream = begun(rig, n=3)
    assert (texts(stream), stream.count(DONE)) == (dict.fromkeys(range(3), TEXT), 1)
    assert stream.count(b'"id":"cmpl-1"') == 3 * len(WORDS)
    assert rig.counts("interruptions") == {"resumed": 1}


def test_a_part_that_cannot_go_on_ends_them_all(rig, monkeypatch):
    async def endless(call):
        await call.open_stream(call.events()[0])
        await asyncio.Event().wait()

    monkeypatch.setattr(resume, "WAIT_SECONDS", 0)
    rig.decode.script = [endless, dying(1, obstacle="seeded sampling")]
    assert "seeded sampling" in last_error(begun(rig, n=2))
    eventually(lambda: any(call.cancelled for call in rig.decode.calls))


@pytest.mark.parametrize("in_stream", [False, True])
def test_a_refusal_of_one_part_is_the_whole_answer(rig, in_stream):
    event = fake.event(fake.error(400, "too long")) + DONE

    @fake.at_once
    async def by_prompt(call):
        refuse = fake.stream(event) if in_stream else fake.reply(400, "too long")
        return await (
            fake.after(lambda: len(rig.decode.calls) == 2, refuse)
            if call.body["prompt"] == "b"
            else fake.wait
        )(call)

    rig.decode.habit = by_prompt
    response = rig.post(json.dumps({"prompt": ["a", "b"], "stream": True}))
    assert response.content == event if in_stream else response.status_code == 400
    eventually(lambda: sum(call.cancelled for call in rig.decode.calls) == 1)
    assert rig.counts("requests") == {"refused": 1}


def test_parts_take_a_seat_each_and_a_client_that_leaves_frees_them_all(start):
    rig = halves(start, seats=3)
    rig.decode.script = [fake.wait] * 3
    several = rig.begin(n=3)
    eventually(lambda: not rig.decode.script)
    single = rig.begin()
    eventually(lambda: 'kvbaton_router_queued{model_name="fake-model"} 1' in rig.http.get("/metrics").text)
    several.close()
    assert single.getresponse().status == 200
    eventually(lambda: [call.cancelled for call in rig.decode.calls] == [True, True, True, False])
    single.close()


def test_a_client_that_does_not_read_holds_up_every_part(rig):
    big, sent = fake.event({"choices": [{"index": 0, "text": "x" * 2**16}]}), []

    async def flood(call):
        response = await call.open_stream()
        while len(sent) < 2000:
            await response.write(big)
            sent.append(call)
            await asyncio.sleep(0)
        return response

    def stalled():
        before = len(sent)
        for _ in range(20):  # each is some turns of the loop that router and workers share
            rig.fleet("state")
        return 0 < before == len(sent)

    rig.decode.habit = flood
    connection = rig.begin(n=2, stream=True)
    eventually(stalled)
    assert len(sent) < 1000
    connection.close()


def test_hidden_states_are_exported_once_for_each_prompt(start):
    prefill = exporter()
    prefill.descriptor = fake.descriptor("prefill", exporter=prefill.descriptor.exporter, runs_whole=False)
    answer = halves(start, prefill).create(prompt=["a", "b"], n=2)
    exports = [call for call in prefill.calls if "export_id" in call.params]
    assert [call.body["prompt"] for call in exports] == ["a", "b"]
    assert answer.kv_transfer_params["hidden_states_paths"] == [path(call) for call in exports]


def test_the_choices_of_a_prompt_share_what_placement_learns_of_it(rig, monkeypatch):
    asked, of = [], Prompts.of

    def counted(self, request, *args, **kwargs):
        asked.append(body.field(request.fields, "prompt"))
        return of(self, request, *args, **kwargs)

    monkeypatch.setattr(Prompts, "of", counted)
    assert len(rig.create(prompt=["a", "b"], n=3).choices) == 6
    assert asked == ["a", "b"]
