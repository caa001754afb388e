"""Follows each worker's feed: its ranks' prefixes go to the index, and their room to its loads."""

import asyncio
import logging

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.prefixes import HEARTBEAT_SECONDS, Update
from kvbaton.protocol.routes import FEED_PATH, SECRET_HEADER, secret_proof
from kvbaton.router.policy.index import PrefixIndex
from kvbaton.router.workers.member import Member

log = logging.getLogger(__name__)

_PATIENCE = aiohttp.ClientTimeout(sock_connect=15, sock_read=3 * HEARTBEAT_SECONDS)
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 5.0
_MAX_LINE_BYTES = 32 << 20

_decode = msgspec.json.Decoder(Update).decode


class Feeds:
    """Members may be followed within its block."""

    def __init__(self, index: PrefixIndex, secret: bytes) -> None:
        self._index = index
        self._proof = {SECRET_HEADER: secret_proof(secret)}
        self._feeds: dict[str, _Feed] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._proof, timeout=_PATIENCE)

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()

    def follow(self, member: Member) -> None:
        """Call it whenever a member has answered a poll. Only a new process makes it do anything."""
        about, known = member.descriptor, self._feeds.get(member.id)
        if about is None or (known and known.member is member and known.about.boot_id == about.boot_id):
            return
        if known:
            self.drop(known.member)
        feed = self._feeds[member.id] = _Feed(member, about, self._index)
        feed.start_guessing()
        if about.cache_tokens and not about.compatibility.is_upstream:
            feed.task = asyncio.create_task(feed.run(self._session))
            self._tasks.add(feed.task)
            feed.task.add_done_callback(self._tasks.discard)

    def drop(self, member: Member) -> None:
        if (feed := self._feeds.get(member.id)) and feed.member is member:
            del self._feeds[member.id]
            if feed.task:
                feed.task.cancel()
            feed.forget()


class _Feed:
    """Of one process. Each connection begins with snapshots, so a new one repairs whatever was missed."""

    def __init__(self, member: Member, about: Descriptor, index: PrefixIndex) -> None:
        self.member, self.about = member, about
        self.task: asyncio.Task[None] | None = None
        self._index = index
        self._ranks = [(member.id, rank) for rank in range(len(about.endpoints))]
        self._sequences: dict[int, int] = {}  # by rank, on this connection
        self._free: dict[int, int | None] = {}  # as each last reported it

    def start_guessing(self) -> None:
        for rank in self._ranks:
            self._index.sized(rank, self.about.cache_tokens)

    def forget(self) -> None:
        """Room that is no longer reported must not hold requests back."""
        self._sequences.clear()
        for rank, load in zip(self._ranks, self.member.loads, strict=False):
            self._index.forget(rank)
            load.reported(None)

    async def run(self, session: aiohttp.ClientSession) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self._read(session)
                why = "it ended"
            except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
                why = repr(error)
            if self._sequences:
                log.info("%s no longer reports its cache: %.200s", self.member, why)
                self.forget()
                self.start_guessing()
                pause = _FIRST_RETRY_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    async def _read(self, session: aiohttp.ClientSession) -> None:
        async with session.get(self.member.listing.url + FEED_PATH, allow_redirects=False) as response:
            while response.status == 200 and (
                line := await response.content.readline(max_line_length=_MAX_LINE_BYTES)
            ):
                self._apply(_decode(line))

    def _apply(self, update: Update) -> None:
        if not 0 <= update.rank < len(self._ranks):
            raise ValueError(f"it has no rank {update.rank}")
        if update.after not in (None, self._sequences.get(update.rank)):
            raise ValueError(f"rank {update.rank}'s updates have a gap")
        self._sequences[update.rank] = update.sequence
        self.member.loads[update.rank].reported(update.free)
        if self._free.get(update.rank, update.free) != update.free:
            self.member.quiet = 0  # a rank that has only unstreamed answers gives no other sign of them
        self._free[update.rank] = update.free
        if self.about.prefixes == "guessed":
            return
        rank = self._ranks[update.rank]
        if update.after is None:
            self._index.replace(rank, update.stored)
        else:
            self._index.removed(rank, update.removed)
            self._index.stored(rank, update.stored)
