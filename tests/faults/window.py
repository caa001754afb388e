"""A vLLM worker extension that shows a scheduler's true state, and sets the pace of its steps.

vLLM's gauges move only with a step, and a call through the engine wakes it, which could free the very blocks
that an idle engine would have kept. So a thread answers instead. At TP 1 the scheduler is in this process.
"""

import gc
import json
import os
import socket
import threading
import time

from vllm.v1.core.sched.scheduler import Scheduler

from tests.inspector import Inspector


class Window(Inspector):
    def open_window(self, port):
        """Each connection brings a line with the new pace or nothing, and gets the state. Returns the pid."""
        gc.unfreeze()  # vLLM hides what it made at start-up from the collector
        (scheduler,) = (found for found in gc.get_objects() if issubclass(type(found), Scheduler))
        gc.freeze()
        pool, execute, pace = scheduler.kv_cache_manager.block_pool, self.model_runner.execute_model, 0.0
        listener = socket.create_server(("", int(port)))

        def paced(step, *args, **kwargs):
            if pace and step.total_num_scheduled_tokens:
                time.sleep(pace)
            return execute(step, *args, **kwargs)

        def answer():
            nonlocal pace
            while True:
                with listener.accept()[0] as peer:
                    pace = float(peer.recv(64).strip() or pace)
                    state = {
                        "blocks": pool.num_gpu_blocks - 1 - pool.get_num_free_blocks(),  # one is never used
                        "requests": len(scheduler.requests),
                        "running": len(scheduler.running),
                    }
                    peer.sendall(json.dumps(state).encode())

        self.model_runner.execute_model = paced
        threading.Thread(target=answer, daemon=True).start()
        return os.getpid()

    def negate_weights(self):
        """Those of the last norm, in memory, where no digest of the files sees it. Twice undoes it."""
        self.model_runner.get_model().model.norm.weight.data.neg_()

    def scramble(self):
        """So that a row which never arrives is not still there from an earlier test."""
        for cache in self.model_runner.kv_caches:
            cache.fill_(7.0)
