"""A vLLM worker that leaves its core free for a while at each step, as a host does for its accelerator."""

import time

from vllm.v1.worker.cpu_worker import CPUWorker


class PacedWorker(CPUWorker):
    def execute_model(self, scheduler_output):
        old = scheduler_output.scheduled_cached_reqs
        before = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        before |= {new.req_id: new.num_computed_tokens for new in scheduler_output.scheduled_new_reqs}
        if counts := scheduler_output.num_scheduled_tokens:
            # A roofline: the longer of reading and computing. Costs are a sum, so no fit is exact.
            reading = 0.04 + 3e-7 * sum(before.values())
            computing = sum(n * (2e-4 + 2e-8 * (before[name] + n / 2)) for name, n in counts.items())
            time.sleep(max(reading, computing))
        return super().execute_model(scheduler_output)
