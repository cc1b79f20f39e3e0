"""The arithmetic of the race, and the command that runs every benchmark. No time is measured."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import run_alone

from benchmarks import exchange, race, race_parts, recorded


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


@pytest.mark.slow
def test_the_one_command_goes_on_after_a_break_and_draws_what_it_has(tmp_path):
    (folder := tmp_path / "full").mkdir()
    (folder / "race.text.md").write_text("## race.text\n")
    (folder / "race.text.json").write_text(json.dumps({"text": made_up_race()}))
    run_alone(run_all, tmp_path)
    assert (folder / "report.md").read_text() == "## race.text\n"
    assert (folder / "race.png").read_bytes().startswith(b"\x89PNG")


def parts_that_run(folder, *options):
    from benchmarks import __main__ as everything

    sys.argv, parts = ["benchmarks", f"--folder={folder}", *options], {}
    everything.run = lambda name, _, __, more: parts.setdefault(name, more) is more
    everything.main()
    return parts


@pytest.mark.slow
def test_surveys_and_soaks_run_only_if_they_are_asked_for(tmp_path):
    quoted = ["race.text", "hugging_face.race", "scaling.text", "scaling.bytes", "faults.latency"]
    assert list(run_alone(parts_that_run, tmp_path)) == quoted
    assert run_alone(parts_that_run, tmp_path, "--only", "faults.ledger") == {"faults.ledger": []}
    assert run_alone(parts_that_run, tmp_path, "--full").items() >= {"faults.overload": [], "race.text": []}.items()


def test_the_peers_recorded_quality_is_not_measured_again(monkeypatch):
    monkeypatch.setattr(exchange, "run_part", lambda *_, seeds, **__: dict.fromkeys(seeds, "measured"))
    options = {"seeds": 2, "quality_workers": 2, "quality_steps": 600, "record": False, "fashion_mnist": Path()}
    arguments = SimpleNamespace(jobs=["text"], methods=["ddp", "distrain"], **options)
    known = recorded.read("quality", "text, 2 workers, 600 steps")["ddp"]
    assert exchange.measure("quality", arguments) == {"text": {"ddp": known[:2], "distrain": "measured"}}
    arguments.quality_steps = 10
    assert exchange.measure("quality", arguments)["text"]["ddp"] == "measured"
