"""`split: auto` and `codec: auto`, in a world whose true speeds and time are the test's."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvbaton.protocol.prefixes import Prompt
from kvbaton.protocol.transfer import Receipt
from kvbaton.router.policy import speeds, split
from kvbaton.router.policy.curve import Curve
from kvbaton.router.policy.placement import Pair, Worker, place_pair
from kvbaton.router.policy.speeds import TINY_TOKENS, Plan, Speeds, process
from tests.router.fake_worker import COMPATIBILITY, descriptor

DETERMINISTIC = replace(COMPATIBILITY, deterministic=True)
SHORT, LONG = 32, 4096
STEP, TOKEN, HANDOVER, TOKEN_BYTES = 0.02, 1e-4, 0.03, 100_000
FAST, EVEN, SLOW = (TOKEN_BYTES / TOKEN * times for times in (20, 1, 0.1))  # bytes a second


def rank(name, tokens, about=None, **state):
    return Worker(name, "", descriptor(name.partition("-")[0], **about or {}), prompt=Prompt(tokens), **state)


@dataclass
class World:
    link: float = FAST
    shrink: float = 0.5
    decode_token: float = TOKEN
    codec: str | None = "c8"
    stall: float | None = None
    now: float = 0.0
    speeds: Speeds = field(default_factory=Speeds)

    def learn(self, *lengths, prefill="prefill-0", decode="decode-0"):
        for tokens in (TINY_TOKENS, TINY_TOKENS, *2 * (lengths or (SHORT, LONG))):
            pair = Pair(rank(prefill, tokens), rank(decode, tokens))
            self.split(pair, Plan(True, "c8", ""))
            self.speeds.computed(pair.decode, TINY_TOKENS, STEP, self.now)
            self.speeds.handed_over(pair.decode, HANDOVER, self.now)
        return self

    def split(self, pair, plan, tail=None):
        tokens, raw = pair.prefill.uncached, pair.decode.uncached * TOKEN_BYTES
        wire = round(raw * self.shrink) if plan.codec == "c8" else raw
        self.speeds.computed(pair.prefill, tokens, STEP + tokens * TOKEN, self.now)
        receipt = Receipt(None, wire, raw, wire / self.link, stall_seconds=self.stall)
        self.speeds.carried(pair, plan, receipt, tail, self.now)

    def plan(self, tokens, streams=0, streamed=True, prefill=None, **decode):
        pair = Pair(
            rank("prefill-0", tokens, **prefill or {}), rank("decode-0", tokens, inflight=streams, **decode)
        )
        return pair, self.speeds.plan(pair, pair.decode, self.codec, streamed, self.now)

    def serve(self, tokens, *args, pause=1.0, **state):
        """One request from its plan to its measurement. Returns its way and the reason."""
        pair, plan = self.plan(tokens, *args, **state)
        if plan.splits:
            self.split(pair, plan)
        else:
            lacked = pair.decode.uncached
            self.speeds.computed(pair.decode, lacked, STEP + lacked * self.decode_token, self.now)
        plan.close()
        self.now += pause
        return f"{plan.codec if plan.splits else 'whole'}: {plan.reason}"


@pytest.mark.parametrize(
    ("link", "tokens", "state", "expected"),
    [
        (FAST, LONG, {}, "whole: no_stall"),
        (FAST, LONG, {"streams": 1}, "c8: streams"),
        (FAST, SHORT, {"streams": 2}, "whole: no_stall"),
        (FAST, SHORT, {"streams": 40}, "c8: streams"),
        (FAST, LONG, {"streams": 2, "prefill": {"backlog": 5 * LONG}}, "whole: prefill_busy"),
        (FAST, LONG, {"streams": 9, "prefill": {"backlog": 5 * LONG}}, "c8: streams"),
        (FAST, LONG, {"streams": 9, "held": LONG - 64}, "whole: cached"),
        (FAST, LONG, {"prefill": {"held": LONG - 64}}, "c8: sooner"),
        (SLOW, LONG, {"prefill": {"held": LONG - 64}}, "whole: slow_link"),
        (SLOW, LONG, {"streams": 2}, "whole: slow_link"),
        (SLOW, LONG, {"streams": 9}, "c8: streams"),
    ],
)
def test_a_request_goes_the_way_that_delays_all_requests_least(link, tokens, state, expected):
    assert World(link).learn().serve(tokens, **state) == expected


def test_a_hand_over_that_stalls_the_streams_as_much_as_a_short_prompt_is_kept_for_long_ones():
    world = World(stall=SHORT * TOKEN).learn()
    assert [world.serve(tokens, streams=40) for tokens in (SHORT, LONG)] == ["whole: no_stall", "c8: streams"]


def test_a_prompt_is_split_until_one_like_it_has_been_timed():
    world = World().learn(SHORT)
    assert [world.serve(LONG, pause=60), world.serve(LONG)] == ["c8: unmeasured", "whole: no_stall"]
    assert world.serve(0) == "c8: unmeasured"


def test_decode_is_taken_to_be_as_quick_as_prefill_until_it_is_seen_to_be_slower():
    world = World(decode_token=3 * TOKEN).learn()
    assert [world.serve(LONG), world.serve(LONG)] == ["whole: no_stall", "c8: sooner"]


def test_requests_that_still_wait_for_prefill_are_not_streams():
    world = World().learn()
    plans = [world.plan(LONG, 3 + queued, prefill={"backlog": queued * LONG})[1] for queued in range(12)]
    assert plans[0].splits
    assert "prefill_busy" in [plan.reason for plan in plans]


def test_an_idle_rank_is_not_stalled_while_more_requests_are_about_to_come():
    world = World().learn()
    for _ in range(10):
        world.serve(SHORT, pause=0.1)
    assert world.serve(LONG) == "c8: streams"
    world.now += 300
    assert world.serve(LONG) == "whole: no_stall"


def test_noise_in_short_prompts_times_is_not_multiplied_by_the_streams():
    world = World().learn()
    for _ in range(5):
        world.speeds.computed(rank("prefill-0", SHORT), SHORT, STEP / 2, 0)
    assert world.serve(SHORT, streams=40) == "c8: streams"


def test_a_link_fills_with_what_is_placed_on_it_and_empties_as_that_ends():
    world = World(SLOW).learn()
    plans = [world.plan(LONG, streams=7)[1] for _ in range(3)]
    assert [plan.reason for plan in plans] == ["streams", "slow_link", "slow_link"]
    for plan in plans:
        plan.close()
    assert world.serve(LONG, streams=7) == "c8: streams"


def test_an_unstreamed_answer_holds_decode_only_for_as_long_as_its_prompt_should():
    world = World().learn()
    pair, _ = world.plan(LONG, streamed=False)
    assert not world.speeds.is_quiet(pair, world.now)
    assert world.speeds.is_quiet(pair, world.now + 2 * LONG * TOKEN)


def test_a_link_that_slows_is_noticed_within_two_requests():
    world = World().learn()
    world.link = SLOW
    assert [world.serve(LONG, streams=2) for _ in range(3)][-1] == "whole: slow_link"


def test_a_link_that_mends_is_noticed_and_one_that_does_not_costs_little():
    world = World(SLOW).learn()
    ways = [world.serve(LONG, streams=2) for _ in range(1200)]
    loss = LONG * TOKEN_BYTES * world.shrink / SLOW - 3 * LONG * TOKEN
    assert set(ways) == {"whole: slow_link", "c8: measuring"}
    assert ways.count("c8: measuring") * loss <= 1.1 * split.LOSS_SHARE * 1200
    world.link = FAST
    assert [world.serve(LONG, streams=2) for _ in range(120)][-1] == "c8: streams"


def test_rare_requests_are_not_all_spent_on_measuring():
    world = World().learn()
    day = [world.serve(SHORT, pause=1000) for _ in range(100)]
    assert day.count("c8: measuring") <= 100 / split.LOSSES


@pytest.mark.parametrize("streamed", [True, False])
def test_running_whole_is_tried_again_only_where_it_would_be_timed(streamed):
    world = World().learn()
    ways = {world.serve(LONG, 1, streamed) for _ in range(100)}
    assert ("whole: measuring" in ways) == streamed


def test_a_first_request_and_a_queue_do_not_pass_for_slowness():
    world = World()
    pair = Pair(rank("prefill-0", LONG), rank("decode-0", LONG))
    world.speeds.computed(pair.prefill, LONG, 60, 0)
    world.speeds.carried(pair, Plan(True, "c8", ""), Receipt(None, 1, 2, 60), None, 0)
    world.learn()
    for _ in range(5):
        world.speeds.computed(pair.prefill, LONG, 60, 0, behind=10 * LONG)
        shared = Receipt(None, LONG * TOKEN_BYTES // 2, LONG * TOKEN_BYTES, 60)
        world.speeds.carried(pair, Plan(True, "c8", "", alone=False), shared, None, 0)
    world.speeds.computed(pair.decode, LONG, STEP + LONG * TOKEN, 0)
    assert world.serve(LONG, streams=1) == "c8: streams"


def test_a_prefill_worker_that_is_never_idle_is_measured_all_the_same():
    world = World()
    for _ in range(2):
        world.speeds.computed(rank("prefill-0", LONG), LONG, 10 * LONG * TOKEN, 0, behind=9 * LONG)
    assert world.serve(LONG, streams=2, prefill={"backlog": 9 * LONG}) == "whole: prefill_busy"


@pytest.mark.parametrize(
    ("world", "state", "expected"),
    [
        ({"link": FAST}, {}, "none: streams, fast_link"),
        ({"link": EVEN}, {}, "c8: streams, fewer_bytes"),
        ({"link": EVEN, "shrink": 1.0}, {}, "none: streams, no_saving"),
        ({"link": FAST}, {"prefill": {"held": LONG - 64}}, "c8: sooner, fewer_bytes"),
        ({"link": FAST}, {"about": {"dtype": "int8"}}, "c8: streams, int8_cache"),
        ({"link": FAST}, {"about": {"compatibility": DETERMINISTIC}}, "c8: streams, deterministic"),
    ],
)
def test_the_codec_is_lossless_where_c8_would_gain_nothing(world, state, expected):
    assert World(codec=None, **world).learn().serve(LONG, streams=9, **state) == expected


def test_the_codec_is_c8_until_the_link_is_measured():
    assert World(codec=None).serve(LONG) == "c8: unmeasured, new_link"


def test_a_link_that_far_outruns_the_codec_is_lossless_for_cached_prompts_too():
    world = World(codec=None).learn()
    pair, plan = world.plan(LONG, prefill={"held": LONG - 1})
    world.split(pair, plan, tail=10 * LONG * TOKEN_BYTES / FAST)
    plan.close()
    assert world.serve(LONG, prefill={"held": LONG - 1}) == "none: sooner, fast_link"


def test_prompts_too_short_to_shrink_say_nothing_of_long_ones():
    world = World(EVEN, shrink=1.0, codec=None).learn(8)
    assert world.serve(LONG) == "c8: unmeasured, fewer_bytes"


def test_a_slow_link_is_shunned_for_a_while():
    world = World().learn(decode="decode-1")
    assert world.speeds.link is None
    world.link = SLOW
    world.learn(decode="decode-0")
    ranks = [rank("prefill-0", LONG), rank("decode-0", LONG), rank("decode-1", LONG, inflight=1)]
    assert place_pair(ranks, (), world.speeds.link).decode.id == "decode-1"
    world.speeds.keep(set(map(process, ranks)), now=600)
    assert place_pair(ranks, (), world.speeds.link).decode.id == "decode-0"


def test_what_is_known_is_bounded_and_leaves_with_its_worker(monkeypatch):
    monkeypatch.setattr(speeds, "MAX_LINKS", 5)
    world = World(SLOW)
    for index in range(16):
        world.learn(prefill=f"prefill-{index // 4}", decode=f"decode-{index % 4}")
    assert len(world.speeds) == 8 + 5
    world.speeds.keep({process(rank("prefill-3", 0)), ("decode-3", "a later boot")}, 0)
    assert (len(world.speeds), world.speeds.link) == (1, None)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.floats(-1, 1000)), min_size=1), st.integers(0, 10**7))
def test_a_curve_gives_a_finite_cost_whatever_it_was_told(samples, size):
    curve = Curve()
    for sample in samples:
        curve.add(*sample, now=0)
    assert -1e-9 <= curve.at(size) <= 1000 * max(1, size) + 1e-3


def test_a_curve_follows_a_cost_that_is_no_line_and_ignores_an_outlier():
    curve = Curve()
    for size in (2**power for power in range(2, 14)):
        for noise in (1, 50, 1):
            curve.add(size, noise * (100 + size + size**2 / 1000), now=0)
    for size in (5, 100, 3000, 7000):
        assert curve.at(size) == pytest.approx(100 + size + size**2 / 1000, rel=0.1)
