"""The same text with another image, adapter or salt shares no KV: not in a cache, nor through a hand-over."""

import shutil
import uuid
from types import SimpleNamespace

import msgspec
import pytest

from kvbaton.protocol.transfer import PrefillParams
from tests import engines
from tests.engine import pictures
from tests.engine.handover import TOLERANCE, Attempt
from tests.engine.pictures import picture, write_adapter
from tests.engines import MODEL, Wanted, call, wait_idle
from tests.following import following

pytestmark = [pytest.mark.engine(turn=8), pytest.mark.slow]

CHAT, BLOCK = "/v1/chat/completions", 32
TEXT = " The runner passes the baton." * 12


@pytest.fixture(scope="module")
def fleet(pool, tmp_path_factory):
    """The roles have the model and the adapters at different paths, and prefill has vLLM's caches off."""
    pool.empty()
    home = tmp_path_factory.mktemp("pictures")
    shutil.copytree(pictures.make(home / "prefill"), home / "decode")
    uncached = ("--no-enable-prefix-caching", "--mm-processor-cache-gb", "0")
    wanted = []
    for role, args, twin in (("prefill", uncached, 2), ("decode", (), 3)):
        seeds = {"red": 0, "blue": 1, "twin": twin}
        modules = [f"{name}={write_adapter(home / f'{role}-{name}', seed)}" for name, seed in seeds.items()]
        args = (
            *args,
            *pictures.ARGS,
            "--block-size",
            str(BLOCK),
            "--enable-lora",
            "--lora-modules",
            *modules,
        )
        wanted.append(Wanted(role, model=role, args=args, env=(("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1"),)))
    own = engines.Pool(lambda name: str(home / name), home)
    try:
        prefill, decode = own.get(*wanted)
        with engines.router([prefill], [decode], codec="none") as url:
            yield SimpleNamespace(prefill=prefill, decode=decode, url=url, home=home)
    finally:
        own.empty()


@pytest.fixture
def salt():
    return uuid.uuid4().hex


def asking(salt, image=0, model=MODEL, **part):
    shown = {"type": "image_url", "image_url": {"url": pictures.data_url(picture(image))}, **part}
    return {
        "model": model,
        "messages": [{"role": "user", "content": [shown, {"type": "text", "text": TEXT}]}],
        "max_tokens": 1,
        "logprobs": True,
        "top_logprobs": 5,
        "return_tokens_as_token_ids": True,
        "cache_salt": salt,
    }


def gap(fleet, answer, image, adapter):
    adapter = adapter and fleet.home / f"decode-{adapter}"
    expected = pictures.logprobs(fleet.decode.folder, TEXT, picture(image), adapter)
    top = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return max(abs(each["logprob"] - expected[int(each["token"].partition(":")[2])]) for each in top)


def reused(fleet, salt, image=0, adapter=None, **part):
    """Whether decode had any of the prompt. It receives the rest, and its answer is the model's."""
    before = fleet.decode.received_tokens()
    status, answer = call(fleet.url + CHAT, asking(salt, image, adapter or MODEL, **part))
    assert status == 200, answer
    assert gap(fleet, answer, image, adapter) < TOLERANCE["none"]
    assert gap(fleet, answer, image + 1, adapter) > 10 * TOLERANCE["none"], "the image must matter"
    wait_idle(fleet.prefill, fleet.decode)
    received, wanted = fleet.decode.received_tokens() - before, answer["usage"]["prompt_tokens"] - 1
    assert received in (wanted, wanted % BLOCK), "the request was not handed over"
    return received < wanted


def test_only_the_same_image_adapter_and_salt_reuse_decodes_cache(fleet, salt):
    cases = [(salt, 0, None), (salt, 1, None), (salt, 0, "red"), (salt, 0, "blue"), (salt + "+", 0, None)]
    assert not any(reused(fleet, *case) for case in cases)
    assert all(reused(fleet, *case) for case in cases[:3])


def test_an_image_goes_by_its_content_whatever_the_client_calls_it(fleet, salt):
    assert not reused(fleet, salt, 4, uuid="one")
    assert not reused(fleet, salt, 5, uuid="one")
    assert reused(fleet, salt, 4, uuid="another")
    status, answer = call(fleet.url + CHAT, asking(salt, uuid="one", image_url=None))
    assert status == 400, answer
    assert "data is not provided" in answer["error"]["message"]


def test_an_adapter_that_is_loaded_again_from_the_same_path_leaves_its_old_kv(fleet, salt):
    for seed in (10, 11):
        for engine in (fleet.prefill, fleet.decode):
            path = write_adapter(fleet.home / f"{engine.wanted.role}-tuned", seed)
            body = {"lora_name": "tuned", "lora_path": str(path), "load_inplace": True}
            assert call(f"{engine.url}/v1/load_lora_adapter", body)[0] == 200
        assert not reused(fleet, salt, adapter="tuned")
    assert reused(fleet, salt, adapter="tuned")


@pytest.mark.parametrize(
    ("offered", "asked", "field"),
    [
        ({"image": 0, "uuid": "one"}, {"image": 1, "uuid": "one"}, "media"),
        ({"model": "red"}, {"model": "blue"}, "adapter"),
        ({"model": "red"}, {}, "adapter"),
        ({"model": "twin"}, {"model": "twin"}, "adapter"),
    ],
)
def test_a_hand_over_between_different_requests_is_refused_by_name(fleet, salt, offered, asked, field):
    attempt = Attempt(fleet.prefill, fleet.decode, asking(salt, **asked))
    params = msgspec.to_builtins(PrefillParams(attempt.id))
    assert call(fleet.prefill.url + CHAT, asking(salt, **offered) | {"kv_transfer_params": params})[0] == 200
    assert call(fleet.decode.url + CHAT, attempt.decode_body())[0] == 500
    receipt = attempt.receipt()
    assert f"{field} differs" in receipt.failure
    assert receipt.wire_bytes == 0
    wait_idle(fleet.prefill, fleet.decode)


def test_where_the_roles_have_different_adapters_of_one_name_the_answer_is_all_decodes(fleet, salt):
    before = fleet.decode.received_tokens()
    status, answer = call(fleet.url + CHAT, asking(salt, model="twin"))
    assert (status, answer["model"]) == (200, "twin")
    assert gap(fleet, answer, 0, "twin") < TOLERANCE["none"]
    assert fleet.decode.received_tokens() == before


def test_the_routers_index_tells_adapters_and_salts_apart_and_leaves_images_to_its_guess(fleet, salt):
    bodies = [
        {"model": model, "prompt": list(range(20, 320)), "max_tokens": 1, "cache_salt": each}
        for model, each in (("red", salt), ("blue", salt), (MODEL, salt), ("red", salt + "+"), ("red", None))
    ]
    shown = asking(salt, 9)
    shown["messages"][0]["content"][0]["image_url"]["url"] = fleet.decode.url + "/never-fetched.png"
    shown["messages"][0]["content"][1]["text"] *= 4
    with following(fleet.prefill, fleet.decode) as view:
        prompts = [view.prompt(body) for body in bodies]
        for done, body in enumerate(bodies, start=1):
            answer = call(fleet.decode.url + "/v1/completions", body)[1]
            assert not answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            expected = [[0, 256 * (number < done)] for number in range(len(bodies))]
            engines.until(lambda expected=expected: list(map(view.held, prompts)) == expected, "the index")
        assert view.prompt(shown, CHAT).is_text
        assert "never-fetched" not in fleet.decode.log.read_text()
        assert view.members[0].descriptor.prefixes == "none"
