"""vLLM schedulers for tests of a decode worker that cannot prefill. Load one with `--scheduler-cls`.

A request steers them through `vllm_xargs`:

- `script`: the tokens to generate, since a random model never writes a tool call.
- `preempt_after`: preempt it whenever one engine has made that many of its tokens.
"""

import time

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus


def _asked(request, name):
    return (request.sampling_params.extra_args or {}).get(name)


def recomputed(request_id):
    """`tests/ascend/test_recompute.py` checks it against vllm-ascend's own."""
    return EngineCoreOutput(request_id, [], finish_reason=FinishReason.STOP, stop_reason="recomputed")


class Scripted(Scheduler):
    def update_from_output(self, scheduler_output, model_runner_output):
        for request_id, row in model_runner_output.req_id_to_index.items():
            request, sampled = self.requests.get(request_id), model_runner_output.sampled_token_ids[row]
            if request and sampled and (script := _asked(request, "script")):
                # By what the engine holds, so a resumed prompt with a token too few or too many goes astray.
                held = list(request.all_token_ids)
                said = max(n for n in range(len(script)) if held[len(held) - n :] == script[:n])
                sampled[:] = [script[said]]
        return super().update_from_output(scheduler_output, model_runner_output)


class DecodeOnly(Scripted):
    """Kills its engine at any step that an Ascend consumer would compute wrongly."""

    def schedule(self, *args, **kwargs):
        for request in list(self.running):
            after = _asked(request, "preempt_after")
            if after and request.num_output_tokens >= after:
                self.running.remove(request)
                self._preempt_request(request, time.monotonic())
        output = super().schedule(*args, **kwargs)
        for request_id, count in output.num_scheduled_tokens.items():
            if count > 1 or self.requests[request_id].num_computed_tokens == count:
                raise RuntimeError(f"a decode worker was made to prefill {count} tokens of {request_id}")
        return output


class Recomputing(DecodeOnly):
    """Ends a preempted request as vllm-ascend's `RecomputeScheduler` does.

    With `preempt_after: 0` that comes before its first token, as it can under asynchronous scheduling.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._given_back = []

    def _preempt_request(self, request, *_, **__):
        self._given_back += self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def schedule(self, *args, **kwargs):
        for request in list(self.requests.values()):
            if _asked(request, "preempt_after") == 0:
                self._preempt_request(request)
        return super().schedule(*args, **kwargs)

    def update_from_output(self, scheduler_output, model_runner_output):
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        while self._given_back:
            request = self._given_back.pop()
            ending = recomputed(request.request_id)
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.insert(0, ending)
        return outputs
