"""The router's index, feeds and prompts with no dispatch, so that a test can ask what they know."""

import asyncio
import contextlib
import json
import threading
from unittest import mock

import msgspec

from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.routes import DESCRIPTOR_PATH
from kvbaton.router.formats import body
from kvbaton.router.formats.legs import COMPLETIONS_PATH, Request
from kvbaton.router.policy.index import PrefixIndex
from kvbaton.router.workers import prompts
from kvbaton.router.workers.feed import Feeds
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.roster import Listing
from kvbaton.router.workers.upstream import Upstream
from tests import engines


class Following:
    """All of it runs on a loop of its own. Workers are named "0", "1" and so on."""

    def __init__(self, secret):
        self.index, self.members = PrefixIndex(), []
        self._upstream = Upstream(secret)
        self.feeds, self._prompts = Feeds(self.index, secret), prompts.Prompts(self._upstream, secret)
        self._loop, self._stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._stack.enter_context(mock.patch.object(prompts, "PATIENCE_SECONDS", 60))
        for part in (self.feeds, self._upstream):
            self.run(self._stack.enter_async_context(part))
        return self

    def __exit__(self, *_):
        self.run(self._stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(90)

    def call(self, function, *args):
        async def on_loop():
            return function(*args)

        return self.run(on_loop())

    def add(self, url, descriptor):
        member = Member(Listing(str(len(self.members)), descriptor.role, url))
        self.members.append(member)
        self.polled(member, descriptor)
        return member

    def polled(self, member, descriptor):
        self.call(member.answered, descriptor)
        self.call(self.feeds.follow, member)

    def prompt(self, fields, path=COMPLETIONS_PATH, wanted=True):
        request = Request(path, body.parse(json.dumps(fields).encode()), {})
        return self.run(self._prompts.of(request, self.members, wanted=wanted))

    def held(self, prompt):
        """For each rank of each worker."""
        held = self.call(self.index.held, prompt)
        return [held.get((each.id, rank), 0) for each in self.members for rank in range(len(each.loads))]

    def free(self):
        return [load.free for member in self.members for load in member.loads]


@contextlib.contextmanager
def following(*real):
    """Of real engines, once each of their ranks has reported."""
    with Following(engines.SECRET) as view:
        for engine in real:
            view.add(engine.url, msgspec.convert(engine.private(DESCRIPTOR_PATH)[1], Descriptor))
        engines.until(lambda: None not in view.free(), "the feeds")
        yield view
