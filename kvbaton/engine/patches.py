"""Every patch that kvbaton makes to vLLM, each with its reason."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from kvbaton.engine import determinism, logs
from kvbaton.protocol.cluster import LOG_FORMAT_VARIABLE
from kvbaton.spec.group import CPU_RAY_VARIABLE


def apply() -> None:
    """vLLM calls this in each process, also of servers that are not ours, so the launch must ask for it."""
    if os.environ.get(LOG_FORMAT_VARIABLE) == "json":
        logs.show_levels()
    if shared := os.environ.get("KVBATON_SHARED_CORES"):
        _read_queues_asleep()
        _rotate_latent_attention_in_torch()
        _cache_no_states_under_speculation()
        _ready_eager_stages()
        if shared == "1":
            # The shared-memory all-reduce spins; gloo sleeps. Five times the token rate at TP 3 on 2 cores.
            _reduce_over_gloo()
    if os.environ.get(CPU_RAY_VARIABLE) == "1":
        # On Ray, vLLM takes the ranks of different nodes for neighbours that can share memory.
        _reduce_over_gloo()
    if determinism.is_on() or (shared and os.environ.get("VLLM_BATCH_INVARIANT") == "1"):
        _check_backends_once_loaded()


def _check_backends_once_loaded() -> None:
    """A connector is made only after the first forward pass, which batch invariance crashes on a CPU."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def load_model(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        wrapper.worker.load_model(*args, **kwargs)
        determinism.check(wrapper.worker.vllm_config)

    # Every platform's worker stands in this wrapper, which passes on what it lacks.
    WorkerWrapperBase.load_model = load_model


def _read_queues_asleep() -> None:
    """Queue readers spin for a second after each message. On a CPU, that takes a core from the model."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0.0)


def _ready_eager_stages() -> None:
    """A pipeline's later stages make room for their input in a warm-up run, which an eager CPU engine skips.

    Its first request would then stop it.
    """
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def compile_or_warm_up_model(wrapper: Any) -> Any:
        times, runner = wrapper.worker.compile_or_warm_up_model(), wrapper.worker.model_runner
        if runner.parallel_config.pipeline_parallel_size > 1 and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
            )
        return times

    WorkerWrapperBase.compile_or_warm_up_model = compile_or_warm_up_model


def _rotate_latent_attention_in_torch() -> None:
    """With the CPU's rotary operator, MLA's logprobs are off by up to 1.2, and differ by TP size.

    This adds `-rotary_embedding` to the custom operators of `--compilation-config`, unless they name it. Only
    the engine knows its model for certain, and the other models keep the faster operator.
    """
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(platform: type, config: Any) -> None:
        update(platform, config)
        model, operators = config.model_config, config.compilation_config.custom_ops
        is_latent = model is not None and getattr(model.hf_text_config, "kv_lora_rank", None)
        if is_latent and not {"+rotary_embedding", "-rotary_embedding"}.intersection(operators):
            operators.append("-rotary_embedding")

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def _cache_no_states_under_speculation() -> None:
    """With prefix caching and speculation, a hybrid model's first step on a CPU dies for want of Triton.

    Extracting hidden states counts as speculation. Only the engine knows for certain that a model is hybrid.
    """
    from vllm.logger import init_logger
    from vllm.model_executor.models.config import MambaModelConfig

    update = MambaModelConfig.verify_and_update_config.__func__

    def verify_and_update_config(rules: type, config: Any) -> None:
        if config.speculative_config and config.cache_config.enable_prefix_caching:
            config.cache_config.enable_prefix_caching = False
            why = "a CPU cannot cache recurrent state with speculation or hidden states"
            init_logger("vllm.kvbaton").warning("Prefix caching is off, since %s.", why)
        update(rules, config)

    MambaModelConfig.verify_and_update_config = classmethod(verify_and_update_config)


def _reduce_over_gloo() -> None:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False


def doze_while_waiting() -> Callable[[], None]:
    """An engine that only waits for a hand-over burns a core on empty steps. Returns the call that wakes it.

    Data-parallel ranks that share experts are left alone: they must all step while any has work.
    """
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc

    from kvbaton.engine.doze import Doze

    doze, step = Doze(), EngineCoreProc._process_engine_step

    def process_engine_step(core: Any) -> bool:
        return bool(step(core)) if isinstance(core, DPEngineCoreProc) else doze.step(step, core)

    EngineCoreProc._process_engine_step = process_engine_step
    return doze.wake


def prepare_server(state: Any) -> None:
    """`state` is that of vLLM's HTTP application, once it serves."""
    config = state.vllm_config
    logs.withhold_requests()
    _prefill_without_grammars(state.engine_client)
    _resume_answers(state)
    _frame_named_streams(state)
    if config.speculative_config and config.speculative_config.method == "extract_hidden_states":
        _await_exports(state.engine_client)
    if config.lora_config:
        _name_adapters_by_weights(state)
    if config.model_config.is_multimodal_model:
        _name_media_by_content()


def _await_exports(engine: Any) -> None:
    """A connector's reply leaves before its ranks hear that the request has ended, so before any file."""
    from kvbaton.engine import exports

    engine.generate = functools.partial(exports.generate, engine.generate)


def _name_adapters_by_weights(state: Any) -> None:
    """vLLM keys KV by an adapter's name and path, which other weights can have later, or on the peer."""
    from kvbaton.engine.adapters import Adapters

    engine, core = state.engine_client, state.engine_client.engine_core
    adapters = Adapters(state.openai_serving_models.lora_requests.values())
    engine.add_lora = functools.partial(adapters.load, engine.add_lora)
    core.add_request_async = functools.partial(adapters.submit, core.add_request_async)


def _name_media_by_content() -> None:
    """vLLM keys KV by a client's `uuid` where there is one, so two images can share it.

    Nor need two engines agree on one image: with its caches off vLLM numbers them as they come, and otherwise
    it mixes in the model's path.
    """
    from vllm.multimodal.processing.inputs import ProcessorInputs

    hashes = ProcessorInputs.get_mm_hashes

    def get_mm_hashes(inputs: Any, model_id: str, *args: Any, **kwargs: Any) -> Any:
        return hashes(dataclasses.replace(inputs, mm_uuid_items=None), "", *args, **kwargs)

    ProcessorInputs.get_mm_hashes = get_mm_hashes


def watch_warm_up(worker_class: Any, check: Callable[[Any], None]) -> None:
    """No interface shows a connector the model's outputs, and vLLM's warm-up does not look at them.

    `check` gets each of them, from one run at least. For a rank that has yet to warm up.
    """
    warm_up = worker_class.compile_or_warm_up_model

    def compile_or_warm_up_model(worker: Any) -> Any:
        # Not a forward hook, which a compiled module skips.
        model_class = type(worker.get_model())
        call, own, runs = model_class.__call__, vars(model_class).get("__call__"), 0

        def checked(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs += 1
            check(outputs := call(*args, **kwargs))
            return outputs

        model_class.__call__ = checked
        try:
            result = warm_up(worker)
            if not runs:
                worker.execute_dummy_batch()
        finally:
            del model_class.__call__
            if own:
                model_class.__call__ = own
        return result

    worker_class.compile_or_warm_up_model = compile_or_warm_up_model


def _resume_answers(state: Any) -> None:
    """vLLM cannot go on with an answer that another engine began.

    A longer prompt would reset its detokenizer, stop strings, parsers and usage.
    """
    from kvbaton.engine import resume

    engine, partial = state.engine_client, functools.partial
    core = engine.engine_core
    core.add_request_async = partial(resume.submit, core.add_request_async, engine.output_processor)
    engine.generate = partial(resume.generate, engine.generate, state.vllm_config)
    if chat := getattr(state, "openai_serving_chat", None):
        chat.create_chat_completion = partial(resume.create, chat.create_chat_completion)
    if text := getattr(state, "openai_serving_completion", None):
        text.create_completion = partial(resume.create, text.create_completion)


def _frame_named_streams(state: Any) -> None:
    """vLLM's Responses and Messages routes hide a failed hand-over, a preemption and an abort.

    And to count a message's tokens makes the next request with one of its images fail.
    """
    from vllm.entrypoints.openai.responses import api_router

    from kvbaton.engine import apis

    engine, partial = state.engine_client, functools.partial
    if messages := getattr(state, "anthropic_serving_messages", None):
        messages.create_messages = partial(apis.create_message, messages, messages.create_messages)
        messages.create_chat_completion = partial(apis.chat_for_message, messages.create_chat_completion)
        messages.count_tokens = partial(apis.count_tokens, messages.count_tokens)
        renderer = messages.online_renderer
        renderer.render_chat = partial(apis.render_chat, renderer.render_chat)
    if responses := getattr(state, "openai_serving_responses", None):
        write = api_router._convert_stream_to_sse_events
        api_router._convert_stream_to_sse_events = partial(apis.written, write)
        responses.create_responses = partial(
            apis.create_response, responses, responses.create_responses, write
        )
        engine.generate = partial(apis.generate, engine.generate)


def _prefill_without_grammars(engine: Any) -> None:
    """vLLM schedules no prompt until its grammar is compiled, and nobody reads a prefill leg's token.

    The router cannot leave the schema out, since it may shape the prompt. A leg with no collector keeps it:
    under vLLM's own connectors, prefill would hold blocks for minutes if decode alone refused a grammar.
    """
    original = engine.generate

    def generate(*args: Any, **kwargs: Any) -> Any:
        params = args[1] if args[1:] else kwargs["sampling_params"]
        if ((params.extra_args or {}).get("kv_transfer_params") or {}).get("collector"):
            params.structured_outputs = None
        return original(*args, **kwargs)

    engine.generate = generate


def survive_seeded_chunks() -> None:
    """Without this, one seeded request whose prompt is chunked kills a CPU engine.

    vLLM samples after every chunk, throws the token away and rewinds the request's generator, which a CPU
    generator cannot do. Hiding the generator from those steps leaves it in the same state.
    """
    from kvbaton.engine.versions import cpu_runner  # not at the top: other people's servers import this file

    if (runner_class := cpu_runner()) is None:
        return
    sample = runner_class.sample_tokens

    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
        hidden = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return sample(runner, *args, **kwargs)
        finally:
            generators.update(hidden)

    runner_class.sample_tokens = sample_tokens


def keep_cached_context(architectures: tuple[str, ...]) -> None:
    """Without AMX, vLLM turns off chunked prefill and prefix caching for MLA, and shrinks its blocks.

    Those are its own CPU backend's limits. These models bring another, so its check is not told of their MLA.
    """
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(platform: type, config: Any) -> None:
        model = config.model_config
        if model is None or model.architecture not in architectures:
            check(platform, config)
            return
        facts = model.model_arch_config
        is_mla, facts.is_deepseek_mla = facts.is_deepseek_mla, False
        try:
            check(platform, config)
        finally:
            facts.is_deepseek_mla = is_mla

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def number_the_cpu() -> None:
    """vLLM's Mooncake connector asks torch for the index of the current accelerator, and a CPU is none."""
    import torch

    torch.accelerator.current_device_index = lambda: 0


def skip_unmetered_connectors() -> None:
    """Up to 0.32, vLLM's Mooncake connector has statistics but no metrics.

    Beside an extra connector, its first statistics would fail an assertion that stops the HTTP server.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorPromMetrics

    observe = MultiKVConnectorPromMetrics.observe

    def observe_metered(metrics: Any, stats: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        metered = {name: each for name, each in stats.items() if name in metrics._prom_metrics}
        observe(metrics, metered, *args, **kwargs)

    MultiKVConnectorPromMetrics.observe = observe_metered


def keep_c8_off_prefill(layers: Mapping[str, Any]) -> None:
    """With a grouped-query C8 checkpoint, vllm-ascend's producer skips any step of one token per request.

    It writes neither the cache nor the output. A prompt's last chunk, or what a prefix hit leaves, can be
    such a step, and its unwritten row can reach the prefix cache. In other steps that class does just what
    its base does, over the same float cache, and the base gets these right too.
    """
    for layer in layers.values():
        impl = getattr(layer, "impl", None)
        if type(impl).__name__ == "AscendC8AttentionBackendImpl":
            impl.__class__ = type(impl).__mro__[1]


def divert_cache_events(pool: Any, queue: Any) -> None:
    """vLLM's block pool appends its KV events to `queue` from now on, and publishes none.

    They carry tokens and salts, and its only publisher is a socket. That also waits for a step, so it
    misses the reset of an idle engine.
    """
    pool.enable_kv_cache_events, pool.kv_event_queue, pool.take_events = True, queue, list


def intercept_prompts(engine: Any, generate: Callable[..., Any]) -> None:
    """Only the call that starts a generation is sure to see the prompt that each of vLLM's APIs renders."""
    engine.generate = functools.partial(generate, engine.generate)
