import threading

import pytest
import uvloop

from tests.router.fake_worker import FakeWorker
from tests.router.rig import Rig, eventually

_closing = []


@pytest.fixture(scope="module")
def loop():
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    while _closing:
        _closing.pop().result(20)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def start(loop):
    """Starts a router. Each role is a number of healthy workers, or a list of workers."""
    rigs = []

    def workers(role, given):
        return [FakeWorker(role) for _ in range(given)] if isinstance(given, int) else given

    def start(prefill=1, decode=1, ready=True, **settings):
        rig = Rig(loop, workers("prefill", prefill), workers("decode", decode), **settings)
        rigs.append(rig)
        if ready:
            eventually(lambda: set(rig.fleet("state")) == {"ready"})
        return rig

    yield start
    for rig in rigs:
        try:
            if not rig.http.is_closed:
                eventually(rig.idle)  # whatever a test did, every load count returns to zero
                eventually(lambda rig=rig: not rig.holdings())
        finally:
            _closing.append(rig.close())


@pytest.fixture
def rig(start):
    return start()
