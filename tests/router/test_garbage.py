"""The router collects garbage seldom, so a request's body, of up to 32 MiB, must not wait for that."""

import gc

from kvbaton.router.door.relay import Relay
from kvbaton.router.formats.legs import Request
from tests.router import fake_worker as fake
from tests.router.rig import eventually

ENDINGS = {
    "decode": [fake.answer, fake.trickle, fake.hang_up, fake.reply(422, "No"), fake.reply(500, "Oops")],
    "prefill": [fake.hang_up, fake.reply(400, "No"), fake.reply(429, "No"), fake.reply(500, "Oops")],
}


def test_a_request_is_freed_as_it_ends_however_it_ends(start, monkeypatch):
    monkeypatch.setattr("kvbaton.router.answering.prefill_leg.GRACE_SECONDS", 0.01)
    monkeypatch.setattr("logging.Logger.isEnabledFor", lambda *_: False)  # pytest keeps the records
    rig = start(2, 2)

    def alive():
        return {id(each) for each in gc.get_objects(0) if type(each) in (Request, Relay)}

    gc.disable()  # so all that is made from now on stays in the youngest generation
    try:
        before = alive()
        for stream in (False, True):
            for role, behaviours in ENDINGS.items():
                for behaviour in behaviours:
                    for worker in rig.workers:
                        worker.script = [behaviour] if worker.descriptor.role == role else []
                    rig.http.post("/v1/completions", json={"prompt": "Hello", "stream": stream})
            for worker in rig.workers:
                worker.calls, worker.script = [], [fake.wait]
            leaving = rig.begin(stream=stream)
            eventually(lambda: any(worker.calls for worker in rig.decodes))
            leaving.close()
        eventually(lambda: alive() <= before)
    finally:
        gc.enable()
