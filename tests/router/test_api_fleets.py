"""The whole API on real fleets of other kinds: with an adapter, vLLM's connector, hidden states, images."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import engines, models
from tests.engine import pictures
from tests.engines import CHUNKED, MODEL, Wanted
from tests.router import clients
from tests.router.test_fidelity import CHAT, comparable, salted
from tests.router.test_whole_api import MESSAGE, RESPONSE, assert_same, hits, prompt_tokens

pytestmark = pytest.mark.slow

RANK = 8
ASKED = (RESPONSE, MESSAGE, RESPONSE | {"stream": True}, MESSAGE | {"stream": True})


def write_adapter(folder):
    config, generator = models.TINY["six-heads"][2], torch.Generator().manual_seed(0)
    shapes = {
        "A": (RANK, config["hidden_size"]),
        "B": (config["num_key_value_heads"] * config["head_dim"], RANK),
    }
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": torch.randn(
            shape, generator=generator
        )
        / 5
        for layer in range(config["num_hidden_layers"])
        for half, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    described = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": RANK,
        "target_modules": ["v_proj"],
        "bias": "none",
    }
    (folder / "adapter_config.json").write_text(json.dumps(described))


@pytest.mark.engine(turn=8)
def test_every_api_reaches_an_adapter_that_only_some_workers_have(pool, tmp_path):
    write_adapter(tmp_path)
    args = ("--enable-lora", "--lora-modules", f"tuned={tmp_path}")
    wanted = [Wanted(role, args=args) for role in ("plain", "prefill", "decode")]
    plain, prefill, decode, without = pool.get(*wanted, engines.DECODE)
    with engines.router([prefill], [without, decode], codec="none") as url:
        assert [card["id"] for card in engines.call(f"{url}/v1/models")[1]["data"]] == [MODEL, "tuned"]
        for asked in ASKED:
            body, before = clients.fresh(asked | {"model": "tuned"}), decode.received_tokens()
            ours, theirs = clients.ask(url, body), clients.ask(plain.url, body)
            if hits(ours):  # prefill had computed the prompt for the decode worker that refused it
                theirs = clients.ask(plain.url, body)
            assert_same(ours, theirs)
            assert decode.received_tokens() - before == prompt_tokens(ours) - 1

        body = salted(CHAT | {"model": "tuned", "max_tokens": 8})
        ours, tuned, base = (
            engines.call(f"{to}/v1/chat/completions", body | {"model": model})[1]["choices"]
            for to, model in ((url, "tuned"), (plain.url, "tuned"), (plain.url, MODEL))
        )
        assert comparable(ours) == comparable(tuned) != comparable(base)
        assert engines.call(f"{url}/tokenize", CHAT | {"model": "tuned"})[0] == 200
        engines.wait_idle(prefill, decode, without)


@pytest.mark.engine(turn=4)
def test_under_vllms_connector_each_leg_reaches_the_rank_that_was_chosen(pool):
    prefill = Wanted("prefill", args=CHUNKED, connector="upstream", fields='{"dataParallel": 2}')
    plain, prefill, decode = pool.get(Wanted("plain"), prefill, Wanted("decode", 2, connector="upstream"))

    def computed():
        return [engines.metrics(prefill.url)("vllm:request_success_total", engine=rank) for rank in "01"]

    for rank in (1, 1, 0, 0):  # left to itself, vLLM would not choose these
        wanted = [count + (index == rank) for index, count in enumerate(computed())]
        body = clients.fresh(RESPONSE)
        engines.call(prefill.url + clients.RESPONSES, body, headers={"x-data-parallel-rank": str(rank)})
        engines.until(lambda wanted=wanted: computed() == wanted, "that rank's count", 10)

    with engines.router([prefill], [decode]) as url:
        for asked in (*ASKED, RESPONSE | {"logit_bias": {"2": 100}}, MESSAGE | {"stop_sequences": [" "]}):
            body, before = clients.fresh(asked), decode.received_tokens()
            ours = clients.ask(url, body)
            assert_same(ours, clients.ask(plain.url, body))
            assert decode.received_tokens() - before >= prompt_tokens(ours) - 1
        assert not engines.metrics(url)("kvbaton_router_failures_total")
        engines.wait_idle(prefill, decode)


@pytest.mark.engine(turn=7)
def test_responses_and_messages_name_their_hidden_states(pool, tmp_path):
    states = {"hiddenStates": {"layers": [1], "path": str(tmp_path)}}
    prefill, decode = pool.get(Wanted("prefill", deployment=json.dumps(states)), engines.DECODE)
    for split in ("always", "never"):
        with engines.router([prefill], [decode], codec="none", split=split) as url:
            for asked in (RESPONSE, MESSAGE):
                body = clients.fresh(asked)
                whole, first = clients.ask(url, body), clients.events(url, body)[0]
                for answer in (whole, first.get("response") or first["message"]):
                    file = load_file(answer["kv_transfer_params"]["hidden_states_path"])
                    assert len(file["hidden_states"]) == prompt_tokens(whole)


@pytest.mark.engine(turn=8)
def test_an_image_can_be_sent_after_its_tokens_were_counted(pool, tmp_path):
    pool.empty()
    own = engines.Pool(lambda name: pictures.make(tmp_path / name), tmp_path)
    source = {"type": "url", "url": pictures.data_url(pictures.picture(0))}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}]}
    try:
        with engines.router([], own.get(Wanted("decode", args=pictures.ARGS)), split="never") as url:
            _, counted = engines.call(f"{url}{clients.MESSAGES}/count_tokens", body)
            answer = clients.ask(url, body | {"max_tokens": 2})
            assert prompt_tokens(answer) == counted["input_tokens"]
            assert not engines.metrics(url)("kvbaton_router_failures_total")
    finally:
        own.empty()
