"""Each promise of the autoscaler, on figures that the test dictates."""

import itertools
import random
from dataclasses import replace

import msgspec
import pytest

from benchmarks.autoscaling import Trial, generated
from kvbaton.capacity import scaling
from tests.capacity.fleet import TARGETS, Fleet, Load

WINDOW = 100
LIGHT = Load()
PROMPTS = Load(rate=10, prompt=3000)  # keeps three prefill replicas busy, and one of decode idle
ANSWERS = Load(rate=10, answer=3000)  # 600 at once, where a replica seats 256
BOTH = replace(PROMPTS, answer=ANSWERS.answer)


def told(fleet):
    return [step.why for _, step in fleet.steps]


def turns(fleet, role):
    ways = [step.after > step.before for _, step in fleet.steps if step.role == role]
    return sum(one != other for one, other in itertools.pairwise(ways))


def edited(stats, **router):
    return msgspec.structs.replace(stats, router=msgspec.structs.replace(stats.router, **router))


def with_workers(stats, change):
    return [msgspec.structs.replace(stats, workers=[change(row) for row in stats.workers])]


@pytest.mark.parametrize(
    ("load", "counts", "words"),
    [
        (PROMPTS, (4, 1), "30,000 prompt tokens arrive a second and 0 wait"),
        (Load(backlog=900_000), (2, 1), "500 prompt tokens arrive a second and 900,000 wait"),
        (
            Load(rate=10, answer=500, context=20_000),
            (1, 3),
            "20,000 tokens of cache each, and the limit is the cache",
        ),
        (Load(rate=10, answer=300, sequence=0.00022), (1, 2), "the limit is the token gap"),
        (ANSWERS, (1, 3), "the limit is the seats"),
    ],
    ids=["prompt tokens", "backlog", "cache", "token gap", "seats"],
)
def test_each_role_follows_its_own_figures_and_names_them(load, counts, words):
    fleet = Fleet(window=WINDOW).run(load, 400)
    assert fleet.counts == counts
    assert any(words in why for why in told(fleet)), told(fleet)


def test_a_queue_at_the_router_is_demand_on_both_roles():
    load = Load(rate=5, prompt=1000, answer=1500)
    assert Fleet().run(load, 200).counts == (1, 1)
    assert min(Fleet().run(replace(load, queued=600), 200).counts) > 1


def test_time_between_steps_counts_towards_the_token_gap():
    load = Load(rate=10, answer=700)
    assert Fleet().run(load, 200).counts[1] == 1
    assert Fleet().run(replace(load, pause=0.02), 200).counts[1] > 1


def test_the_ranks_of_a_replica_share_its_load():
    assert Fleet(ranks=4).run(replace(BOTH, answer=500, sequence=0.00025), 300).counts == (1, 1)


def test_prompts_that_decode_computes_itself_are_its_load():
    fleet = Fleet(1, 4).run(LIGHT, 30).run(replace(PROMPTS, whole=True), 400)
    assert fleet.counts[0] == 1
    assert 4 < fleet.counts[1] < 9
    fleet.policy = fleet.policy._replace(targets=TARGETS._replace(first_token=0.35))
    why = told(fleet.run(replace(PROMPTS, whole=True), 60))[-1]
    assert why.startswith("Scaling decode")
    assert "the limit is the first token" in why


def test_the_last_token_of_a_prompt_that_was_handed_over_is_no_prompt_on_decode():
    seen = Fleet().run(PROMPTS, 15).memory.intervals[-1]
    assert (seen.roles["prefill"].computed, seen.roles["decode"].computed) == (150_000, 0)


def test_long_prompts_that_never_meet_take_one_replica():
    fleet = Fleet()
    for _ in range(12):
        fleet.run(Load(rate=0.2, prompt=14_000), 5).run(Load(rate=0), 55)
    assert fleet.steps == []


def test_a_target_that_an_idle_replica_misses_buys_no_endless_replicas():
    fleet = Fleet().run(replace(ANSWERS, step=0.06), 400)
    assert fleet.counts[1] < 16
    assert "even an idle replica misses that target" in told(fleet)[-1]


def test_replicas_that_are_starting_are_not_asked_for_again():
    fleet = Fleet(3, 3, startup=300).run(PROMPTS, 600)
    assert [(step.before, step.after) for _, step in fleet.steps] == [(3, 4)]


def test_it_at_most_doubles_what_is_ready():
    fleet = Fleet(4, 1, startup=300).run(replace(PROMPTS, rate=100), 250)
    assert fleet.counts[0] == 8
    assert "only 4 are ready so far" in told(fleet)[0]


def test_the_longer_a_start_up_the_further_it_runs_ahead_of_a_rising_load():
    def asked(startup):
        fleet = Fleet(4, 1, startup=startup)
        for poll in range(120):
            fleet.run(replace(PROMPTS, rate=10 + poll / 2), 5)
        return fleet

    quick, slow = asked(10), asked(120)
    assert slow.counts[0] >= quick.counts[0] + 2
    assert slow.ready("prefill") > 69.5 * 0.3  # the replicas that the last load keeps busy
    assert "a replica takes 120 s to start" in told(slow)[-1]


@pytest.mark.parametrize("watched", [5, 100])
def test_a_lone_burst_starts_nothing(watched):
    assert Fleet().run(LIGHT, watched).run(PROMPTS, 10).run(LIGHT, 100).steps == []


def test_it_does_not_go_on_growing_once_a_spike_has_passed():
    fleet = Fleet().run(LIGHT, 100).run(replace(BOTH, rate=100), 45)
    assert (fleet.counts, fleet.run(LIGHT, 500).counts) == ((3, 3), (3, 3))


def test_what_was_needed_under_other_targets_is_forgotten():
    fleet = Fleet()
    fleet.policy = fleet.policy._replace(targets=TARGETS._replace(first_token=0.3), budget=5)
    fleet.run(PROMPTS, 200)
    fleet.policy = fleet.policy._replace(targets=TARGETS, budget=None)
    assert fleet.run(PROMPTS, 200).counts == (4, 1)


def test_replicas_that_routers_do_not_use_are_made_up_for_but_not_without_end():
    def failing(*numbers):
        def change(row):
            held = row.role == "prefill" and int(row.id.split("-")[1]) in numbers
            return msgspec.structs.replace(row, state="failing") if held else row

        return lambda stats: with_workers(stats, change)

    assert Fleet(2, 1, window=WINDOW).run(LIGHT, 400, failing(0)).steps == []
    (why,) = told(Fleet(4, 1).run(PROMPTS, 400, failing(0)))
    assert "from 4 to 5: routers hold 1 out of rotation" in why
    assert Fleet(4, 1).run(PROMPTS, 900, failing(*range(1, 64))).counts == (8, 1)


def test_what_bursts_take_is_kept_between_them_and_is_more_than_a_level_load_takes():
    fleet = Fleet()
    for _ in range(10):
        fleet.run(LIGHT, 60).run(PROMPTS, 20)
    assert turns(fleet, "prefill") == 0
    assert "in bursts" in told(fleet)[-1]
    assert fleet.counts[0] > Fleet().run(PROMPTS, 300).counts[0]


def test_a_step_gives_the_figures_that_set_its_count():
    fleet = (
        Fleet(3, 1).run(Load(rate=10, prompt=2000), 100).run(PROMPTS, 25).run(replace(PROMPTS, rate=90), 5)
    )
    (why,) = told(fleet)
    assert "as of 5 s ago, 30,000 prompt tokens arrive" in why


def test_a_short_window_does_not_take_most_of_its_load_for_a_burst():
    fleet = Fleet(4, 1, window=30)
    for _ in range(10):
        fleet.run(PROMPTS, 15).run(LIGHT, 15)
    assert all(step.after > step.before for _, step in fleet.steps)


@pytest.mark.parametrize("seed", range(8))
def test_a_noisy_level_load_does_not_make_it_flap(seed):
    source, fleet = random.Random(seed), Fleet(startup=20, window=WINDOW)
    rate = source.uniform(5, 30)
    for _ in range(300):
        fleet.run(replace(BOTH, rate=rate * source.uniform(0.9, 1.1)), 5)
    assert max(turns(fleet, role) for role in ("prefill", "decode")) <= 1
    assert min(fleet.counts) > 1


def test_it_shrinks_only_after_a_window_and_by_a_third_at_most():
    fleet = Fleet(9, 1, window=WINDOW).run(LIGHT, 0.85 * WINDOW)
    assert fleet.steps == []
    times, steps = zip(*fleet.run(LIGHT, 300).steps, strict=True)
    assert [step.after for step in steps] == [6, 4, 2, 1]
    assert min(later - at for at, later in itertools.pairwise(times)) >= scaling.PAUSE


@pytest.mark.parametrize(("startup", "seconds"), [(5, 600), (120, 1200), (900, 1800)])
def test_the_window_follows_the_start_up(startup, seconds):
    ((at, _),) = Fleet(2, 1, startup=startup).run(LIGHT, seconds).steps
    assert at >= 0.9 * seconds


def _restarting(stats):
    def change(row):
        boot = str(stats.router.uptime)
        return msgspec.structs.replace(row, stats=msgspec.structs.replace(row.stats, boot_id=boot))

    return with_workers(stats, change)


def _stuck(stats):
    def change(row):
        idle = {"computed_tokens": 0, "generated_tokens": 0, "steps": 0, "busy_seconds": 0, "running": 9}
        return msgspec.structs.replace(row, stats=msgspec.structs.replace(row.stats, **idle))

    return with_workers(stats, change)


def test_workers_that_are_stuck_are_not_taken_for_idle():
    fleet = Fleet(4, 3, window=WINDOW).run(LIGHT, 3 * WINDOW, _stuck)
    assert fleet.steps == []
    assert "have requests, and report no steps" in fleet.holding


@pytest.mark.parametrize("load", [Load(rate=0), replace(BOTH, rate=50)], ids=["idle", "overloaded"])
@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (lambda stats: [], "no router is ready"),
        (lambda stats: [stats, None], "a router gave no figures"),
        (lambda stats: [edited(stats, uptime=0)], "a router's figures are stale"),
        (lambda stats: [edited(stats, boot_id=str(stats.router.uptime))], "a router has started or stopped"),
        (
            lambda stats: with_workers(stats, lambda row: msgspec.structs.replace(row, stats=None)),
            "a prefill worker gave no figures",
        ),
        (_restarting, "a prefill worker's counts have started again"),
    ],
)
def test_without_usable_figures_it_holds_still_and_then_goes_on(load, answers, cause):
    fleet = Fleet(4, 3, window=WINDOW).run(BOTH, 20).run(load, 3 * WINDOW, answers)
    assert (fleet.steps, fleet.holding) == ([], f"Holding still: {cause}.")
    assert fleet.run(LIGHT, WINDOW / 2).steps == []  # the time without figures was no lull
    assert (fleet.run(LIGHT, 3 * WINDOW).counts, fleet.holding) == ((1, 1), None)


def test_two_routers_see_one_load():
    def halves(stats):
        (stats,) = with_workers(stats, lambda row: msgspec.structs.replace(row, backlog=row.backlog // 2))
        half = {"served": stats.router.requests["served"] // 2}
        return [edited(stats, boot_id=boot, requests=half) for boot in "ab"]

    load = replace(BOTH, backlog=1_200_000)
    assert Fleet().run(load, 200, halves).steps == Fleet().run(load, 200).steps != []


@pytest.mark.parametrize("outcome", ["shed", "cancelled"])
def test_requests_that_are_shed_or_give_up_in_the_queue_count_as_demand(outcome):
    def losing(stats):
        lost = 4 * stats.router.requests["served"]
        requests = stats.router.requests | {outcome: lost}
        return [edited(stats, requests=requests, abandoned=lost * (outcome == "cancelled"))]

    fifth = replace(BOTH, rate=BOTH.rate / 5)
    assert Fleet().run(fifth, 300).counts == (2, 1)
    assert Fleet().run(fifth, 300, losing).counts in ((4, 3), (4, 4))


def test_a_draining_replica_counts_against_the_budget():
    fleet = Fleet(2, 1, budget=5)
    fleet.draining["decode"] = 2
    assert fleet.run(PROMPTS, 200).counts == (2, 1)
    fleet.draining.clear()
    assert fleet.run(PROMPTS, 10).counts == (4, 1)


def test_a_role_gives_up_devices_of_a_full_budget_to_one_that_is_shorter_of_them():
    fleet = Fleet(7, 1, budget=8, window=WINDOW).run(replace(PROMPTS, rate=30), 200)
    assert fleet.run(replace(BOTH, rate=30), 400).counts in ((5, 3), (4, 4))
    assert any("the budget of 8 devices" in why for why in told(fleet))


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_load_it_keeps_to_its_limits_and_explains_every_change(seed):
    source = random.Random(seed)
    least, most, devices = (
        source.randint(1, 2),
        source.randint(3, 9),
        (source.randint(1, 4), source.randint(1, 4)),
    )
    budget = source.randint(least * sum(devices), most * sum(devices))
    start = source.randint(1, 12), source.randint(1, 12)
    fleet = Fleet(*start, startup=20, least=least, most=most, devices=devices, budget=budget, window=WINDOW)
    for _ in range(12):
        load = Load(source.choice([0, 1, 10, 40]), source.randint(1, 4000), source.randint(1, 3000))
        answers = source.choice([lambda stats: [None], *[lambda stats: [stats]] * 4])
        for _ in range(source.randint(1, 30)):
            prefill, decode = fleet.run(load, 5, answers).counts
            assert least <= min(prefill, decode) <= max(prefill, decode) <= most
            assert prefill * devices[0] + decode * devices[1] <= budget

    for role, first, last in zip(("prefill", "decode"), start, fleet.counts, strict=True):
        steps = [(at, step) for at, step in fleet.steps if step.role == role]
        assert [*(step.before for _, step in steps), last] == [first, *(step.after for _, step in steps)]
        for _, step in steps:
            assert step.why.startswith(f"Scaling {role} from {step.before} to {step.after}: ")
        for (at, step), (later, following) in itertools.pairwise(steps):
            assert later - at >= WINDOW or not step.before < step.after > following.after


def test_behind_the_real_placement_a_wave_is_followed_in_target_and_no_request_is_lost():
    trial = Trial(generated(900)[:1], copies=2)
    run = trial.scaled(startup=30, window=120)
    counts = [step.after for _, step in run.steps if step.role == "prefill"]
    assert counts[-1] < max(counts)
    assert len(run.served) == len(trial.trace.arrivals)
    assert all(each.last_token >= each.first_token for each in run.served)  # NaN for one that was cut off
    assert trial.shares(run)[0] >= 0.95
