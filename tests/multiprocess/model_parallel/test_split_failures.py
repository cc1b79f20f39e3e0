"""Under hybrid parallelism with min_workers, a lost worker takes only its own replica out."""

import os
import random
import signal
from collections import Counter

import mortal
import pytest
import split
import torch
import toy
from harness import Raised, on_hosts, outcomes, run_alone
from mortal import RUN, STRATEGIES, Diary, Fate, reports
from torch.utils.data import DataLoader


def settings(kind, front_end, **others):
    prefix = "net." * (front_end == "trainer")
    inside = {
        "sharded": {},
        "tensor": {"plan": {f"{prefix}0": "colwise", f"{prefix}3": "rowwise"}},
        "pipeline": {"split_points": [f"{prefix}3"], "loss": "mse_loss"},
    }
    return {"parallelism": "hybrid", "model_parallel": inside[kind] | {"group_size": 2}, "min_workers": 2} | others


def survive(front_end, config, folder, fate, hosts=(2, 2, 2), **options):
    """The whole model's weights. A worker whose replica has lost another may end with any error."""
    results = outcomes(sum(hosts), RUN[front_end], config, folder, fate, variables=on_hosts(*hosts), **options)
    lost = {rank // 2 for rank in fate._deaths}
    traces = [each.trace for rank, each in enumerate(results) if isinstance(each, Raised) and rank // 2 not in lost]
    assert not traces, "\n".join(traces)
    found = reports(folder)
    assert [(report["rank"], report["seven"]) for report in found] == [
        (rank, 7) for rank in range(sum(hosts) - 2 * len(lost))
    ]
    for part in range(2):
        toy.assert_identical([report["weights"] for report in found[part::2]])
    return split.saved_weights(folder / "end.ckpt")


def assert_equals_one_process(kind, weights, folder, workers=4):
    diary = Diary(folder, batch_sharers=1 if kind == "sharded" else 2)
    founders = workers // diary.batch_sharers
    expected = diary.one_process(lambda step, _: founders * mortal.schedule(step))
    torch.testing.assert_close(weights, expected, rtol=1e-9, atol=1e-9)
    counts = Counter((epoch, sample) for epoch, _, samples, _ in diary.steps() for sample in samples)
    assert set(counts.values()) == {1}
    return len(counts)


PLACES = {
    "forward": {3: ("forward", 3)},
    "worker 0 in forward": {0: ("forward", 2)},
    "inside the group": {1: ("the end of a backward pass", 3)},
    "exchange": {1: ("the gradient exchange", 5)},
    "validation": {2: ("validation", 1)},
    "checkpoint": {1: ("the collection of", 4)},
    "two replicas": {0: ("forward", 2), 5: ("forward", 3)},
}


@pytest.mark.parametrize("front_end", RUN)
@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow_grid
@pytest.mark.slow
def test_the_other_replicas_equal_one_process_on_their_batches(front_end, kind, place, tmp_path):
    hosts = (2, 2, 2) if place in ("forward", "two replicas") else (4,)
    config = settings(kind, front_end, lr_scaling="linear")
    weights = survive(front_end, config, tmp_path, Fate(PLACES[place]), hosts, epochs=2)
    assert assert_equals_one_process(kind, weights, tmp_path, sum(hosts)) == 2 * mortal.SAMPLES


@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.slow
def test_a_frozen_worker_takes_its_replica_out(kind, tmp_path):
    config = settings(kind, "trainer", lr_scaling="linear", recovery={"heartbeat_timeout": 2}, num_workers=4)
    run_alone(mortal.supervised, "trainer", config, tmp_path, Fate({1: ("forward", 3)}, signal.SIGSTOP), epochs=1)
    assert len(reports(tmp_path)) == 2
    assert assert_equals_one_process(kind, split.saved_weights(tmp_path / "end.ckpt"), tmp_path) == mortal.SAMPLES


@pytest.mark.parametrize("front_end", RUN)
@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.parametrize("strategy", ["compressed", "local", "streaming"])
@pytest.mark.slow_grid
@pytest.mark.slow
def test_a_death_in_any_collective(front_end, kind, strategy, tmp_path, request):
    chance = random.Random(request.node.name + os.environ.get("TEST_SEED", ""))
    fate = Fate({chance.randrange(6): ("", chance.randrange(30, 150))})
    weights = survive(front_end, settings(kind, front_end, **STRATEGIES[strategy]), tmp_path, fate, epochs=2)
    (net := toy.network()).load_state_dict(weights)
    assert toy.loss_of(net, mortal.data()[:]) < toy.loss_of(toy.network(), mortal.data()[:])


@pytest.mark.parametrize("front_end", RUN)
@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.slow_grid
@pytest.mark.slow
def test_with_too_few_workers_it_stops_with_a_checkpoint_and_resumes(front_end, kind, tmp_path):
    recovery = {"resume_folder": str(tmp_path / "saved")}
    config = settings(kind, front_end, lr_scaling="linear", min_workers=3, recovery=recovery)
    results = outcomes(4, RUN[front_end], config, tmp_path, Fate({1: ("forward", 3)}), epochs=1)
    assert all("leaves 2 of the min_workers=3" in each.message for each in results[2:])
    weights = survive(front_end, config, tmp_path, Fate(), (4,), epochs=1)
    assert assert_equals_one_process(kind, weights, tmp_path) == mortal.SAMPLES


def test_a_replica_leaves_as_one_on_sigterm(tmp_path):
    fate = Fate({3: ("forward", 3)}, signal.SIGTERM)
    weights = survive("trainer", settings("sharded", "trainer", lr_scaling="linear"), tmp_path, fate, (4,), epochs=1)
    assert assert_equals_one_process("sharded", weights, tmp_path) == mortal.SAMPLES


class Mortal(split.Model):
    def on_train_batch_start(self, batch, batch_idx):
        if (toy.rank(), batch_idx) == (1, 2):
            mortal.die()

    def validation_step(self, batch):
        self(batch[0])


@pytest.mark.parametrize("kind", split.KINDS)
def test_without_min_workers_all_end_with_an_error(kind):
    results = outcomes(4, split.train, "trainer", split.settings(kind, hybrid=True), model=Mortal)
    assert [each and each.kind for each in results] == ["CommunicationError", None, *["CommunicationError"] * 2]


def validated_after_a_death(config):
    trainer = toy.trainer(config, max_epochs=1)
    trainer.fit(model := Mortal(), DataLoader(toy.data(), 2))
    trainer.validate(model, DataLoader(toy.data(), 2), verbose=False)
    return trainer.strategy.executor.mesh_place.replicas


def test_the_last_replica_can_go_on_to_validate():
    results = outcomes(4, validated_after_a_death, split.settings("sharded", hybrid=True, min_workers=2))
    assert results[2:] == [1, 1]
