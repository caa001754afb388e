"""vllm-ascend's ending for a preempted request, and a resume through its release of vLLM's detokenizer."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import transformers


@pytest.fixture
def ending(vllm_ascend):
    from vllm_ascend.core import recompute_scheduler as theirs

    scheduler = object.__new__(theirs.RecomputeScheduler)
    step = SimpleNamespace(recomputed_reqs=[theirs.RecomputeReqInfo("request", 0)])
    with mock.patch.object(theirs.Scheduler, "update_from_output", return_value={}):
        (ending,) = scheduler.update_from_output(step, None)[0].outputs
    return ending


def byte_tokenizer():
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(alphabet))}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def test_the_test_scheduler_ends_a_request_as_the_real_one_does(ending):
    from tests.schedulers import recomputed

    assert recomputed("request") == ending


@pytest.mark.parametrize("logprobs", [None, 2])
def test_an_answer_goes_on_inside_a_character_until_it_is_preempted_again(ending, logprobs):
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.sampling_params import RequestOutputKind, SamplingParams
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

    from kvbaton.engine.resume import Leg
    from kvbaton.protocol.resume import Resume

    tokenizer, delta = byte_tokenizer(), RequestOutputKind.DELTA
    prompt, (*before, last) = tokenizer.encode("Hi"), tokenizer.encode("abc東")
    params = SamplingParams(max_tokens=20, min_tokens=8, stop="東京", logprobs=logprobs, output_kind=delta)
    request = EngineCoreRequest(
        "request", prompt, None, params, None, 0, None, None, None, external_req_id="id"
    )
    processor, queue = (
        OutputProcessor(tokenizer, collect_stats=False),
        RequestOutputCollector(delta, "request"),
    )
    asked = CompletionRequest(prompt=prompt, stream=True)
    leg = Leg(Resume([[token] for token in before]), asked)

    async def engine():
        processor.add_request(request, None, queue=queue)
        sent = await leg.continued(request, processor)
        assert sent.prompt_token_ids == prompt + before
        assert (sent.sampling_params.max_tokens, sent.sampling_params.min_tokens) == (15, 3)
        for output in (EngineCoreOutput("request", [last]), ending):
            processor.process_outputs([output])
            yield queue.get_nowait()

    async def serving():
        async for output in leg.outputs(engine(), params):
            assert output.prompt_token_ids == prompt
            yield f"data: {output.outputs[0].text}\n\n"

    async def relayed():
        return [event async for event in leg.events(serving())]

    # `東` is whole, and held back since it may begin the stop string.
    said, preemption = asyncio.run(relayed())
    assert said == f"data: c\n:kvbaton [{last}],\n\n"
    assert '"stop_reason":"recomputed"' in preemption
