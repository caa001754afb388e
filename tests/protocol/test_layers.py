from kvbaton.prefill_worker.layers import Layers
from tests.kv_transfer.caches import planes

PLANES = planes(2, layers=4)
NAMES = list(dict.fromkeys(plane.layer for plane in PLANES))


def reports(transfers, seconds_per_layer):
    layers = Layers(PLANES)
    layers.begin(transfers, 0)
    return [layers.written(name, (n + 1) * seconds_per_layer) for n, name in enumerate(NAMES)]


def test_slow_layers_are_reported_one_by_one():
    assert reports(1, 0.05) == [{0, 1}, {2, 3}, {4, 5}, {6, 7}]


def test_quick_layers_and_many_transfers_are_reported_several_at_a_time():
    assert reports(1, 0.003) == reports(10, 0.03) == [set(), {0, 1, 2, 3}, set(), {4, 5, 6, 7}]


def test_a_step_with_nothing_to_hand_over_reports_nothing():
    assert not any(reports(0, 1))
