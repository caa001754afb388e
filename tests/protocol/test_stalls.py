import pytest

from kvbaton.decode_worker.stalls import FRESH_STEPS, Stalls


class Engine(Stalls):
    now = 0.0

    def run(self, *steps, idle=False, has_prompt=False):
        """Steps of so many seconds. The last one's length is known only when another begins."""
        for seconds in steps:
            self.step(self.now, idle=idle, has_prompt=has_prompt)
            self.now += seconds
        return self


def test_a_hand_over_is_charged_what_it_adds_to_steps_and_not_what_a_prompt_adds():
    engine = Engine().run(2, 2, 9, 2, 2)
    engine.open("one")
    engine.run(3, 4).run(50, has_prompt=True).run(2, 2)
    assert engine.close("one", 30) == pytest.approx(3)


def test_those_that_are_open_together_share_the_charge():
    engine = Engine().run(2, 2)
    engine.open("one")
    engine.open("two")
    engine.run(8, 3)
    assert engine.close("two", 30) == pytest.approx(3)
    engine.run(2)
    assert engine.close("one", 500) == pytest.approx(4)


def test_nothing_is_said_with_no_answers_to_hold_up_or_no_like_steps_to_compare_with():
    engine = Engine()
    engine.open("first")
    assert engine.run(3, 3).close("first", 30) is None
    engine.run(2, 2).open("answers end")
    assert engine.run(60, idle=True).run(2, 2).close("answers end", 30) is None
    engine.run(2, 2).open("long")
    assert engine.run(*[3] * (FRESH_STEPS + 1)).close("long", 30) is None
    engine.run(2, 2, 2, 2).open("next")
    assert engine.run(3, 2).close("next", 30) == pytest.approx(1)


def test_steps_that_happen_to_be_quick_cancel_those_that_happen_to_be_slow():
    engine, said = Engine(), []
    for name, step in (("slow", 7), ("quick", 1)):
        engine.run(2, 2, 2, 2).open(name)
        said.append(engine.run(step, 2).close(name, 30))
    assert said == [pytest.approx(5), pytest.approx(2)]
