"""How the router follows workers' feeds and learns a request's prompt. tests/engine has the real ends."""

import json
from contextlib import closing

import msgspec
import pytest

from kvbaton.protocol.prefixes import STRIDE, Prompt, Update
from kvbaton.router.formats.legs import CHAT_PATH
from kvbaton.router.workers import prompts
from tests.following import Following
from tests.router.fake_worker import MODEL, REPORTS, SECRET, FakeWorker, rendered, wait
from tests.router.rig import eventually
from tests.router.test_admission import queued

TEXT = "baton " * 200
PROMPT = rendered(TEXT)
IDS = list(TEXT.encode())


@pytest.fixture
def view():
    with Following(SECRET) as view:
        view.workers = []
        yield view
        for worker in view.workers:
            view.run(worker.stop())


def add(view, role="prefill", **changes):
    worker = FakeWorker(role, **changes)
    view.run(worker.start())
    view.workers.append(worker)
    view.add(worker.url, worker.descriptor)
    return worker


def test_each_ranks_prefixes_and_room_are_followed(view):
    worker = add(view, endpoints=("a", "b"), **REPORTS)
    worker.holds[1], worker.free[1] = PROMPT.digests[:3], -5
    eventually(lambda: (view.held(PROMPT), view.free()) == ([0, 3 * STRIDE], [1 << 20, -5]))
    worker.holds[1] = PROMPT.digests[:1]
    eventually(lambda: view.held(PROMPT) == [0, STRIDE])


def test_a_lost_feed_leaves_no_stale_room_and_a_snapshot_repairs_what_it_missed(view):
    worker = add(view, **REPORTS)
    worker.holds[0], worker.free[0] = PROMPT.digests, 0
    eventually(lambda: view.free() == [0])
    worker.feed_down = True
    eventually(lambda: (view.held(PROMPT), view.free()) == ([0], [None]))
    worker.holds[0], worker.feed_down = PROMPT.digests[:2], False
    eventually(lambda: (view.held(PROMPT), view.free()) == ([2 * STRIDE], [0]))


@pytest.mark.parametrize(
    "line",
    [Update(0, 9, 7, after=8), Update(1, 1, 7), Update(-1, 1, 7), "no update"],
    ids=["gap", "rank", "negative", "garbage"],
)
def test_an_update_that_does_not_fit_starts_the_feed_again(view, line):
    worker = add(view, **REPORTS)
    worker.holds[0] = PROMPT.digests[:1]
    eventually(lambda: view.held(PROMPT) == [STRIDE])
    view.run(worker.feeds[0].write(msgspec.json.encode(line) + b"\n"))
    eventually(lambda: len(worker.feeds) == 2 and view.held(PROMPT) == [STRIDE])


def test_a_snapshot_may_be_long(view):
    worker = add(view, **REPORTS)
    worker.holds[0] = frozenset((*range(1 << 60, (1 << 60) + 50_000), *PROMPT.digests))
    eventually(lambda: view.held(PROMPT) == [len(PROMPT.digests) * STRIDE])


@pytest.mark.parametrize("ending", ["restart", "leave"])
def test_a_guess_lasts_as_long_as_its_process(view, ending):
    worker = add(view, cache_tokens=2 * STRIDE)
    eventually(lambda: view.free() == [2 * STRIDE])
    view.call(lambda: view.index.expect(("0", 0), PROMPT)(True))
    view.polled(view.members[0], worker.descriptor)
    assert view.held(PROMPT) == [2 * STRIDE]
    if ending == "restart":
        view.polled(view.members[0], msgspec.structs.replace(worker.descriptor, boot_id="next"))
    else:
        view.call(view.feeds.drop, view.members[0])
    assert view.held(PROMPT) == [0]


def test_nobody_is_asked_where_the_answer_cannot_change_the_choice(view):
    workers = [add(view, role, **REPORTS) for role in ("prefill", "decode")]
    alone = view.prompt({"prompt": TEXT}, wanted=False)
    short = view.prompt({"prompt": TEXT[:400]})
    assert [(each.tokens, each.digests) for each in (alone, short)] == [(300, ()), (100, ())]
    assert not any(worker.renders for worker in workers)
    add(view, "decode", **REPORTS)
    assert view.prompt({"prompt": TEXT}, wanted=False) == PROMPT
    assert len(workers[0].renders) == 1


def test_nothing_is_hashed_for_workers_with_no_prefix_cache(view):
    add(view, prefixes="none")
    assert not view.prompt({"prompt": TEXT}).digests


def test_token_ids_are_hashed_in_the_router_unless_a_worker_might_change_them(view):
    worker = add(view, **REPORTS)
    assert view.prompt({"prompt": IDS}) == PROMPT
    assert view.prompt({"model": MODEL, "prompt": IDS, "cache_salt": "s"}) == rendered(TEXT, salt="s")
    assert not worker.renders
    view.prompt({"model": "an adapter", "prompt": IDS})
    view.prompt({"prompt": IDS, "truncate_prompt_tokens": 200})
    assert len(worker.renders) == 2


@pytest.mark.parametrize("bad", [-1, 1 << 40, 1 << 70, 0.5, "a", [1]])
def test_a_prompt_of_bad_ids_is_left_for_the_engine_to_refuse(view, bad):
    add(view, **REPORTS)
    assert view.prompt({"prompt": [*IDS, bad], "model": [], "cache_salt": {}}).is_text


@pytest.mark.parametrize("fault", ["frozen", "dead", "secret"])
def test_a_worker_that_does_not_render_costs_only_precision(view, fault, monkeypatch):
    worker = add(view, **REPORTS)
    worker.frozen, worker.secret = fault == "frozen", b"another" if fault == "secret" else SECRET
    if fault == "dead":
        view.run(worker.kill())
    with monkeypatch.context() as patch:
        patch.setattr(prompts, "PATIENCE_SECONDS", 0.05)
        prompt = view.prompt({"prompt": TEXT})
    assert (prompt.is_text, prompt.tokens, len(prompt.digests)) == (True, 300, 2)


def test_without_events_text_is_told_apart_by_model_salt_and_tools(view):
    worker = add(view)
    body = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}]}
    view.call(lambda sent: view.index.expect(("0", 0), sent)(True), view.prompt(body, CHAT_PATH))
    longer = {"messages": [*body["messages"], {"role": "assistant", "content": TEXT}]}
    changes = (longer, {"model": "adapter"}, {"cache_salt": "s"}, {"tools": [{}]})
    held = [view.held(view.prompt(body | change, CHAT_PATH))[0] for change in changes]
    assert held == [pytest.approx(2 * STRIDE, abs=2), 0, 0, 0]
    assert not worker.renders


def test_a_picture_goes_by_its_content_and_is_not_sent_to_be_rendered(view):
    worker = add(view, **REPORTS)
    eventually(lambda: None not in view.free())

    def showing(letter):
        url = "data:image/png;base64," + "A" * 100_000 + letter
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": TEXT}]
        return view.prompt({"messages": [{"role": "user", "content": parts}]}, CHAT_PATH)

    view.call(lambda sent: view.index.expect(("0", 0), sent)(True), showing("B"))
    assert 800 < showing("B").tokens < 900
    assert view.held(showing("B"))[0] > 700
    assert view.held(showing("C")) == [0]
    assert not worker.renders


@pytest.mark.parametrize("prompt", [TEXT * 60, IDS * 4], ids=["text", "ids"])
def test_a_prompt_far_too_long_is_neither_hashed_nor_given_more_room_than_fits(view, prompt):
    worker = add(view, **REPORTS)
    assert view.prompt({"prompt": prompt}) == Prompt(worker.descriptor.max_model_len)
    assert not worker.renders


def served(rig, text, **fields):
    headers = rig.post(json.dumps({"prompt": text, **fields})).headers
    return headers["x-kvbaton-prefill"], headers["x-kvbaton-worker"], headers["x-kvbaton-placement"]


def test_a_request_goes_to_the_workers_that_report_its_prefix(start):
    prefills, decodes = ([FakeWorker(role, **REPORTS) for _ in range(3)] for role in ("prefill", "decode"))
    prefills[2].holds[0], decodes[1].holds[0] = PROMPT.digests, PROMPT.digests
    rig = start(prefills, decodes)
    eventually(lambda: all(each.loads[0].reports for each in rig.router.fleet.members.values()))
    assert {served(rig, [*IDS, turn]) for turn in range(4)} == {("prefill-2", "decode-1", "cache")}
    assert served(rig, IDS, cache_salt="another")[2] == "load"


def test_without_events_a_request_goes_where_its_text_went_before(start):
    rig, texts = start(3, 3), [f"{number} {TEXT}" for number in range(3)]
    firsts = [served(rig, text) for text in texts]
    assert [len({each[part] for each in firsts}) for part in range(3)] == [3, 3, 1]
    eventually(rig.idle)
    again = [served(rig, text + "and so") for text in reversed(texts)]
    assert again == [(prefill, decode, "cache") for prefill, decode, _ in reversed(firsts)]


@pytest.mark.parametrize("relief", ["room", "lost feed"])
def test_requests_wait_while_decode_reports_no_room(start, relief):
    decode = FakeWorker("decode", **REPORTS)
    decode.script, decode.free[0] = [wait], 0
    rig = start(1, [decode], max_queue=1)
    eventually(lambda: rig.router.fleet.members["decode-0"].loads[0].free == 0)
    with closing(rig.begin()) as first:
        eventually(lambda: decode.calls)
        with closing(rig.begin()) as second:
            eventually(lambda: queued(rig) == 1)
            assert rig.post('{"prompt": "Hello"}').status_code == 429
            decode.feed_down, decode.free[0] = (False, 10_000) if relief == "room" else (True, 0)
            assert second.getresponse().status == 200
        decode.proceed.set()
        assert first.getresponse().status == 200


def test_many_tiny_pictures_do_not_multiply_a_body():
    text = b'"data:%s",' % (b"A" * 256) * 20_000
    assert len(prompts._without_media(text)) < 1.2 * len(text)


def test_ranks_with_no_prefix_cache_are_not_credited_with_what_is_on_its_way(start):
    decodes = [FakeWorker("decode", prefixes="none") for _ in range(2)]
    rig = start([FakeWorker("prefill", **REPORTS)], decodes)
    for _ in range(8):
        rig.text()  # which warms them up
    connections = []
    for decode in decodes:
        decode.habit = wait
    for count in range(1, 5):
        connections.append(rig.begin(prompt=TEXT))
        eventually(lambda count=count: sum(len(decode.calls) for decode in decodes) == 8 + count)
    assert rig.fleet("inflight")[1:] == [2, 2]
    for connection in connections:
        connection.close()


def test_room_that_changes_is_a_sign_of_life(start):
    rig = start(decode=[FakeWorker("decode", **REPORTS)])
    member = rig.router.fleet.members["decode-0"]
    eventually(lambda: member.loads[0].free)
    member.quiet = 10
    rig.decode.free[0] = 5000
    eventually(lambda: member.quiet == 0)
