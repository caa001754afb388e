"""A scheduler's account of its prefixes, and what its followers are told."""

import random

import pytest

from kvbaton.engine import holdings as module
from kvbaton.engine.holdings import Followers, Holdings
from kvbaton.protocol import prefixes
from kvbaton.protocol.messages import Follow
from kvbaton.protocol.prefixes import HEARTBEAT_SECONDS, STRIDE

ROOT = prefixes.root(b"secret", "", "")


def store(holdings, tokens, size, rng):
    """In chunks, as an engine does. Returns the blocks' hashes."""
    hashes, done = [hash(tuple(tokens[:stop])) for stop in range(size, len(tokens) + 1, size)], 0
    while done < len(hashes):
        stop = rng.randint(done + 1, len(hashes))
        chunk = hashes[done:stop], tokens[done * size : stop * size]
        holdings.extend(hashes[done - 1], *chunk) if done else holdings.begin(ROOT, *chunk)
        done = stop
    return hashes


@pytest.mark.parametrize("size", [16, 48, 128, 200, 512])
def test_a_follower_at_any_distance_learns_just_the_prefixes_of_the_cached_blocks(size, monkeypatch):
    monkeypatch.setattr(module, "JOURNAL", 12)
    rng, holdings, cached = random.Random(size), Holdings(), []
    known, after, kinds = set(), None, set()
    for _ in range(150):
        if rng.random() < 0.02:
            holdings.clear()
            cached.clear()
        elif cached and rng.random() < 0.5:
            _, hashes = rng.choice(cached)
            holdings.remove(hashes.pop() for _ in range(rng.randint(0, len(hashes))))
        else:
            tokens = [token for token in rng.choices((1, 2), (4, 1), k=rng.randrange(14)) for _ in range(100)]
            cached.append((tokens, store(holdings, tokens, size, rng)))
        if rng.random() < 0.3:
            update = holdings.update(0, 0, after)
            kinds.add((after is None, update.after is None))
            known = (set() if update.after is None else known - set(update.removed)) | set(update.stored)
            after = update.sequence
            prompts = (prefixes.of_tokens(ROOT, [*each[: len(kept) * size], 0]) for each, kept in cached)
            assert known == {digest for prompt in prompts for digest in prompt.digests}
    assert kinds >= {(False, False), (False, True)}, "some must be changes, and some repairs"


def test_what_follows_an_unknown_block_is_left_out():
    holdings = Holdings()
    holdings.extend("a picture", ["next"], [1] * STRIDE)
    holdings.remove(["next"])
    assert holdings.update(0, 0, None).stored == []


def test_secret_adapter_and_salt_each_start_another_chain():
    starts = [(b"a", "", ""), (b"b", "", ""), (b"a", "x", ""), (b"a", "", "x"), (b"a", "", "\ud800")]
    firsts = {prefixes.of_tokens(prefixes.root(*start), [1] * 200).digests[0] for start in starts}
    assert len(firsts) == len(starts)


def test_a_follower_is_answered_once_on_news_or_at_a_heartbeat():
    holdings, followers = Holdings(), Followers(3)
    for peer, free in ((b"current", 10), (b"behind", 9)):
        followers.receive(peer, Follow("", 0, free), 0)
    for now, expected in ((1, [b"behind"]), (HEARTBEAT_SECONDS, [b"current"]), (100, [])):
        followers.outbox.clear()
        followers.tell(holdings, 10, now)
        assert [peer for peer, _ in followers.outbox] == expected
        assert all((each.update.rank, each.update.free) == (3, 10) for _, each in followers.outbox)
