"""With min_workers, the workers that are left go on. None is replaced here."""

import random
import time

import mortal
import pytest
import toy
from harness import run_workers
from mortal import SAMPLES, STRATEGIES, Diary, Fate, reports
from survivors import assert_each_sample_once, each_front_end, linear, survive
from toy import assert_match

from lightning_distrain.membership.elastic import heartbeat


def assert_plan_is_kept(diary, founders):
    step = founders * mortal.BATCH
    sizes = [min(step, SAMPLES - first) for first in range(0, SAMPLES, step)]
    assert [len(samples) for _, _, samples, _ in diary.steps()] == sizes * mortal.EPOCHS


PLACES = {
    "forward": {1: ("forward", 4)},
    "worker 0 in forward": {0: ("forward", 14)},
    "exchange": {0: ("the gradient exchange", 9)},
    "vote": {2: ("the commit", 40)},
    "validation": {0: ("validation", 2)},
    "metric": {0: ("the metric", 2)},
    "collection for a checkpoint": {0: ("the collection of", 2)},
    "checkpoint": {0: ("the writing of a checkpoint", 1)},
    "set-up": {0: ("the broadcast of the model", 1)},
    "two at once": {0: ("forward", 5), 2: ("forward", 5)},
    "recovery": {1: ("forward", 3), 0: ("the reconfiguration", 1)},
}


@each_front_end
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow_grid
def test_survivors_equal_one_process_on_their_batches_and_use_each_sample_once(front_end, place, tmp_path):
    deaths = PLACES[place]
    weights = survive(front_end, {"lr_scaling": "linear"}, tmp_path, Fate(deaths), survivors=3 - len(deaths))
    diary = Diary(tmp_path)
    assert_match(weights, diary.one_process(linear(3)))
    assert_each_sample_once(diary)
    assert_plan_is_kept(diary, 3)


@pytest.mark.parametrize(("front_end", "last"), [("trainer", "the end of fit"), ("fabric", "barrier")])
def test_a_death_in_the_last_collective_does_not_fail_a_job_that_needs_all_workers(front_end, last, tmp_path):
    # The hand-written loop saves after each epoch, with a barrier, and ends with one more.
    fate = Fate({0: (last, 1 if front_end == "trainer" else mortal.EPOCHS + 1)})
    weights = survive(front_end, {"min_workers": 3, "lr_scaling": "linear"}, tmp_path, fate, survivors=2)
    assert_match(weights, Diary(tmp_path).one_process(linear(3)))


@each_front_end
def test_without_a_loss_it_changes_nothing(front_end, tmp_path):
    weights = survive(front_end, {}, tmp_path, Fate(), survivors=3)
    assert_match(weights, Diary(tmp_path).one_process(lambda step, _: mortal.schedule(step)))
    assert [workers for _, workers, _, _ in Diary(tmp_path).steps()] == [3] * 33


@each_front_end
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow_grid
def test_every_strategy_survives_a_death_in_a_random_collective(front_end, strategy, tmp_path):
    generator = random.Random(f"{front_end}{strategy}")
    fate = Fate({generator.randrange(3): ("", generator.randrange(40, 120))})
    weights = survive(front_end, STRATEGIES[strategy], tmp_path, fate, hosts=(2, 1), survivors=2)
    net = toy.network()
    before = toy.loss_of(net, mortal.data().tensors)
    net.load_state_dict(weights[0])
    assert toy.loss_of(net, mortal.data().tensors) < before / 2


def with_slow_name_lookups(*arguments):
    connect = heartbeat.store_of
    heartbeat.store_of = lambda *args: time.sleep(2.5) or connect(*args)
    mortal.Module.on_train_start = lambda _: time.sleep(3)
    mortal.fit(*arguments, epochs=1)


@pytest.mark.slow
def test_slow_name_lookups_at_the_start_evict_nobody(tmp_path):
    settings = {"min_workers": 1, "recovery": {"heartbeat_timeout": 1}}
    run_workers(3, with_slow_name_lookups, settings, tmp_path, Fate())
    assert [report["rank"] for report in reports(tmp_path)] == [0, 1, 2]
