"""Which failed probes are held against a restarted worker."""

import asyncio
from types import SimpleNamespace

import pytest

from kvbaton.cli import admission
from kvbaton.errors import KvbatonError
from kvbaton.router.answering.probe import _DEADLINE_SECONDS as DEADLINE


class Scripted(admission.Admission):
    """Its first ten probes fail, each after `seconds`. `loads` are the decode workers' open requests."""

    def __init__(self, monkeypatch, loads, seconds):
        members = [("prefill-0", "prefill", 0), *((f"decode-{n}", "decode", x) for n, x in enumerate(loads))]
        alike = {"health": "ready", "descriptor": SimpleNamespace(boot_id="1")}
        fleet = {name: SimpleNamespace(id=name, role=role, inflight=x, **alike) for name, role, x in members}
        super().__init__(SimpleNamespace(members=fleet), None, ["c8"])
        self.asked = []
        monkeypatch.setattr(admission, "RETRY_SECONDS", 0)
        monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: seconds * len(self.asked)))

    async def probe(self, prefill, decode):
        self.asked.append(decode)
        if len(self.asked) <= 10:
            raise KvbatonError("no good")
        return "passed"


@pytest.mark.parametrize(
    ("loads", "seconds"), [((5, 1), DEADLINE - 1), ((0, 0), DEADLINE)], ids=["in time", "idle peers"]
)
def test_a_worker_fails_once_every_peer_has_failed_it_thrice(monkeypatch, loads, seconds):
    scripted = Scripted(monkeypatch, loads, seconds)
    with pytest.raises(KvbatonError, match="no good"):
        asyncio.run(scripted.prove("prefill-0"))
    assert sorted(scripted.asked) == ["decode-0"] * 3 + ["decode-1"] * 3


def test_a_probe_that_waited_in_a_busy_peers_queue_is_not_held_against_it(monkeypatch, capsys):
    scripted = Scripted(monkeypatch, (5, 1), DEADLINE)
    assert asyncio.run(scripted.prove("prefill-0")) == "passed"
    assert set(scripted.asked) == {"decode-1"}
    assert capsys.readouterr().err.count("no good. decode-1 is busy, so prefill-0 is probed again") == 10
