"""How an attempt at a request goes wrong, and which worker is held to blame."""

from typing import Literal

from kvbaton.protocol.resume import STOPPED
from kvbaton.router.errors import GoneError, UnreachableError, WorkerError
from kvbaton.router.formats import rewrite
from kvbaton.router.metrics import Stage
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.upstream import Answer

# Of the first suspect. Unreachable: it had gone before its leg. Died: it went while it had the request.
Fate = Literal["alive", "unreachable", "died"]

_QUOTED_CHARACTERS = 300
# A server outlives its engine by some seconds, and meanwhile answers everything with vLLM's EngineDeadError.
_ENGINE_DEAD = b"EngineCore encountered an issue"


class AttemptError(WorkerError):
    def __init__(
        self, cause: str, stage: Stage, *suspects: Worker, fate: Fate = "alive", busy: bool = False
    ) -> None:
        super().__init__(cause)
        self.stage = stage
        self.suspects = suspects
        self.fate = fate
        self.busy = busy  # the worker's queue is full


class LegRefusedError(Exception):
    """An engine found fault with the request itself."""

    def __init__(self, worker: Worker, answer: Answer) -> None:
        super().__init__(described(worker, answer))
        self.worker = worker
        self.answer = answer


def described(worker: Worker, answer: Answer) -> str:
    """An engine's error on one line. It is quoted, because it may repeat a client's text."""
    message = rewrite.error_message(rewrite.refusal(500, answer.body))
    return f"{worker.id} answered {answer.code}: {message[:_QUOTED_CHARACTERS]!r}"


def of_error(worker: Worker, stage: Stage, error: WorkerError) -> AttemptError:
    if isinstance(error, UnreachableError):
        return AttemptError(str(error), stage, worker, fate="unreachable")
    return AttemptError(str(error), stage, worker, fate="died" if isinstance(error, GoneError) else "alive")


def of_answer(worker: Worker, stage: Stage, answer: Answer) -> AttemptError:
    """For a 5xx."""
    fate: Fate = "died" if _ENGINE_DEAD in answer.body or STOPPED in answer.body else "alive"
    return AttemptError(described(worker, answer), stage, worker, fate=fate, busy=answer.code == 503)


def of_prefill(worker: Worker, answer: Answer) -> AttemptError | LegRefusedError | None:
    """What is wrong with the reply to a prefill leg, if anything is."""
    if answer.code >= 500:
        return of_answer(worker, "prefill", answer)
    if answer.code != 200:
        return LegRefusedError(worker, answer)
    if rewrite.is_aborted(answer.body):
        return AttemptError(f"{worker.id} aborted the request", "prefill", worker, fate="died")
    return None
