"""One resource's autoscaler: it asks the routers for their figures, and advises the next pass."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from kvbaton.capacity.scaling import INTERVAL_SECONDS, Memory, decide
from kvbaton.operator.router_client import RouterClient, RouterError
from kvbaton.operator.sizes import Advice, Question
from kvbaton.operator.store import Family
from kvbaton.protocol.stats import FleetStats

log = logging.getLogger(__name__)

# A poll or two are lost whenever a router or an engine comes or goes, which is no news.
_POLLS_TO_COMPLAIN = 4


class Autoscaler:
    """What it remembers is lost with the operator. That only delays the next step down."""

    def __init__(self) -> None:
        self.advice = Advice()
        self._question: Question | None = None
        self._memory = Memory()
        self._held = 0  # polls in a row

    def ask(self, question: Question | None) -> None:
        """After each pass. With None it rests."""
        self._question = question
        if question is None:
            self.advice, self._held = Advice(), 0

    def hear(self, answers: Sequence[FleetStats | None], now: float, trouble: str = "") -> bool:
        """One poll, of which `trouble` says why an answer is None. Returns whether a pass is called for."""
        if (question := self._question) is None:
            return False
        decision = decide(question.policy, answers, question.replicas, self._memory, now)
        self._memory, before = decision.memory, self.advice
        self._held = self._held + 1 if decision.holding else 0
        holding = before.holding if decision.holding else ""
        # An error's words may differ each time, and each new message is a write.
        if self._held == _POLLS_TO_COMPLAIN:
            holding = f"Holding still: {trouble}" if trouble else decision.holding
        self.advice = Advice(decision.steps, holding)
        return bool(decision.steps) or holding != before.holding

    async def run(self, client: RouterClient, family: Family, wake: Callable[[], None]) -> None:
        """Returns once there is no question."""
        while question := self._question:
            next_poll = time.monotonic() + INTERVAL_SECONDS
            found = await asyncio.gather(*(client.stats(family[0], router) for router in question.routers))
            answers = [None if isinstance(each, RouterError) else each for each in found]
            trouble = next((str(each) for each in found if isinstance(each, RouterError)), "")
            try:
                if self.hear(answers, time.monotonic(), trouble):
                    wake()
            except Exception as error:
                log.exception("%s/%s: the routers' figures cannot be used", *family)
                self._memory, self.advice = Memory(), Advice(holding=f"Holding still: {error!r}")
                wake()
            await asyncio.sleep(next_poll - time.monotonic())
