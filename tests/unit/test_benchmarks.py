"""The arithmetic of the race, and the command that runs every benchmark. No time is measured."""

import json
import math
import sys
from types import SimpleNamespace

import pytest
from harness import run_alone

from benchmarks import race, race_parts


def racer(*losses):
    return race_parts.Racer(SimpleNamespace(model=None), None, target=2.0, losses=list(losses))


def test_the_target_is_passed_between_the_last_two_evaluations():
    result = racer((96, 9.0, 2.5), (160, 16.0, 2.03), (176, 20.0, 1.99)).result()
    assert (result["steps"], result["reached"]) == pytest.approx((172, 19))
    assert racer((96, 9.0, 2.5)).result()["reached"] is None
    assert not racer((96, 9.0, math.nan)).goes_on()


@pytest.mark.parametrize("first", [-2, 1, 4])
def test_the_rate_is_tuned_to_the_fewest_steps_from_either_side(monkeypatch, first):
    def finished(method, job, seed, notch, target):
        return racer((300 + 10 * abs(notch - 1), 1.0, 2.0))

    monkeypatch.setattr(race_parts.Racer, "of", finished)
    monkeypatch.setattr(race_parts.dist, "get_rank", lambda: 1)
    result = race_parts.tune_rate(None, "ddp", 2.0, first)
    assert (result["notch"], result["steps"], {0, 2} <= result["tried"].keys()) == (1, 300, True)


def made_up_race():
    def run(seconds):
        choice = {"gradient_compression": True, "compressor": None, "sync_frequency": 1, "local_steps": {}}
        return {"reached": seconds, "turns": [0.1], "choice": choice}

    seeds = [
        {"auto_tune": run(own), "ddp": run(None), "fp16": run(15), "no_communication": run(None)} for own in (8, 12)
    ]
    return {"target": 2, "rates": {"ddp": {"notch": 2, "steps": 300}}, "races": {"1gbit": seeds}}


def test_the_best_peer_is_one_that_arrives():
    assert "| 1 Gbit/s | 8.0, 12.0 | torch's fp16 hook | 15.0, 15.0 | 1.50x | 100% |" in race.race_tables(
        made_up_race()
    )


def run_all(folder):
    from benchmarks import __main__ as everything

    sys.argv = ["benchmarks", f"--folder={folder}", "--fashion-mnist=nowhere", "--only", "race"]
    everything.run = lambda name, *_: name != "race.vision" and pytest.fail(f"{name} is run again")
    with pytest.raises(SystemExit, match=r"These failed: race\.vision\."):
        everything.main()


def test_the_one_command_goes_on_after_a_break_and_draws_what_it_has(tmp_path):
    (tmp_path / "race.text.md").write_text("## race.text\n")
    (tmp_path / "race.text.json").write_text(json.dumps({"text": made_up_race()}))
    run_alone(run_all, tmp_path)
    assert (tmp_path / "report.md").read_text() == "## race.text\n"
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")
