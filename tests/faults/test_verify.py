"""`kvbaton verify`, as a user runs it."""

import json
import subprocess
import sys

import pytest

from tests.faults.fleet import AFTER_A_CUT_SECONDS, FALLS_BACK, until

pytestmark = pytest.mark.faults


def verify(fleet, *words):
    """Its report, in which `pairs` is by their ids, and its standard error."""
    argv = [sys.executable, "-m", "kvbaton", "verify", fleet.router.url, "--json", *words]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == {"pass": 0, "fail": 1}[report["verdict"]]
    return {(row["prefill"], row["decode"]): row for row in report["pairs"]}, report, done.stderr


def failed(rows):
    return [pair for pair, row in rows.items() if row["verdict"] != "pass"]


def test_a_healthy_fleet_passes_with_a_warning_of_a_fall_back_to_tcp(fleet, say):
    fleet.ready()
    rows, report, error = verify(fleet)
    say("\n".join([*report["warnings"], *report["notes"]]))
    assert (len(rows), failed(rows), error) == (4, [], "")
    assert all(row["transport"] == "tcp" and row["prefill_bytes_per_second"] for row in rows.values())
    assert f"fell back to TCP on {FALLS_BACK}:" in report["warnings"][0]
    fleet.wait_idle()


def test_it_names_other_weights_that_only_the_numbers_show(fleet, say):
    fleet.ready()
    fleet.decodes[1].ranks("negate_weights")
    try:
        rows, _, error = verify(fleet, "--quick")
    finally:
        fleet.decodes[1].ranks("negate_weights")
    say(error)
    assert failed(rows) == [("prefill-0", "decode-1"), ("prefill-1", "decode-1")]
    assert "so the two hold different weights" in error
    fleet.wait_idle()


@pytest.mark.parametrize("megabits", [10, *(pytest.param(n, marks=pytest.mark.slow) for n in (100, 1000))])
def test_a_shaped_link_is_not_overstated_and_a_slow_one_is_warned_of(fleet, say, megabits):
    fleet.ready()
    fleet.network.slow("prefill-0", "decode-1", f"{megabits}mbit", burst=f"{max(16, megabits // 8)}k")
    rows, report, _ = verify(fleet, "--worker", "prefill-0")
    shaped, free = rows["prefill-0", "decode-1"], rows["prefill-0", "decode-0"]
    share = shaped["bytes_per_second"] * 8 / (megabits * 1e6)
    unshaped, needed = free["bytes_per_second"] / 1e6, shaped["prefill_bytes_per_second"] / 1e6
    say(f"{share:.3f} of {megabits} Mbit/s; {unshaped:.0f} MB/s unshaped; prefill makes {needed:.1f} MB/s")
    assert share < 1.05  # the first burst passes at once
    if megabits == 10:  # seconds on the wire, beside which a busy machine's delays are small
        assert share > 0.5
        assert any("prefill-0 -> decode-1 is too slow" in warning for warning in report["warnings"])
    fleet.wait_idle()


def test_it_names_the_pair_whose_link_is_cut_and_passes_once_that_is_mended(fleet, say):
    fleet.ready()
    fleet.network.cut("prefill-1", "decode-0")
    rows, _, error = verify(fleet, "--quick")
    say(error)
    assert failed(rows) == [("prefill-1", "decode-0")]
    assert error.startswith("kvbaton: error: prefill-1 -> decode-0 failed: ")
    assert "did not answer" in error

    fleet.network.mend()
    # TCP has backed off, perhaps for longer than one probe waits.
    until(lambda: not failed(verify(fleet, "--quick")[0]), "the link to mend", AFTER_A_CUT_SECONDS)
    fleet.wait_idle(AFTER_A_CUT_SECONDS)
