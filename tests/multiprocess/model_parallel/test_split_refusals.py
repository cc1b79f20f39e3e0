"""What cannot work with a split model is refused, with its cause."""

import copy
import random
from functools import partial

import pytest
import split
import torch
import toy
from harness import messages, on_hosts
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_distrain import DistributedConfig, DistributedDataParallel, DistributedTrainer

HYBRID = {"parallelism": "hybrid"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallelism": "shardd"}, "Did you mean 'sharded'"),
        ({"model_parallel": {"blocks": ["a"]}}, "cannot take effect under parallelism=data"),
        ({"model_parallel": {"distributed_checkpoint": True}}, "cannot take effect under parallelism=data"),
        (split.settings("sharded", model_parallel={"plan": {"a": "colwise"}}), "plan is for tensor"),
        (split.settings("tensor", model_parallel={"group_size": 2}), "group_size is for hybrid"),
        (split.settings("tensor", model_parallel={"plan": {"a": "columns"}}), "not one of: colwise"),
        (split.settings("tensor", True, model_parallel={"micro_batches": 2}), "with tensor inside"),
        ({"parallelism": "pipeline"}, "needs model_parallel.split_points and model_parallel.loss"),
        (split.settings("pipeline", model_parallel={"split_points": ["a", "a"]}), "none twice"),
        (split.settings("sharded", gradient_compression=True), "compression acts between replicas"),
        (split.settings("tensor", sync_frequency=2), "sync_frequency acts between replicas"),
        (split.settings("pipeline", min_workers=1), "min_workers acts between replicas"),
        (HYBRID | {"sync_strategy": "async"}, "asynchronous"),
        (HYBRID | {"sync_strategy": "hierarchical"}, "hierarchical"),
        (HYBRID | {"auto_tune": True}, "auto_tune"),
        (HYBRID | {"min_workers": 2, "recovery": {"max_restarts": 1}}, "not replaced"),
    ],
)
def test_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        DistributedConfig(**settings)


def test_usual_spellings():
    inside = {"plan": {0: "ColWise", "b": ColwiseParallel()}, "group_size": "2", "distributed_checkpoint": "yes"}
    settings = DistributedConfig(parallelism="Hybrid", model_parallel=inside).model_parallel
    assert (settings.kind("hybrid"), settings.plan["0"], settings.group_size) == ("tensor", "colwise", 2)
    assert "0x" not in repr(settings)
    assert DistributedConfig(parallelism="FSDP", model_parallel={"blocks": [split.Block, 3]}).model_parallel.blocks == (
        "Block",
        "3",
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (split.settings("sharded", True, num_workers=3), "Groups of 2 do not divide the job's 3"),
        (HYBRID | {"num_workers": 2}, "would have one replica"),
        (split.settings("pipeline", num_workers=3), "makes 2 stages, one for each worker, but the job has 3"),
    ],
)
def test_sizes_before_any_worker_starts(settings, message):
    for make in (toy.trainer, partial(DistributedDataParallel, toy.network())):
        with pytest.raises(ValueError, match=message):
            make(settings)


class Disordered(split.Net):
    def forward(self, inputs):
        return self.last(self.blocks[0](self.blocks[1](self.first(inputs))))


class Branching(split.Net):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class Uninitialised(split.Net):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2, device="meta"))


class Manual(split.Model):
    automatic_optimization = False


class Unchanged(split.Model):
    def training_step(self, batch):
        return toy.loss_of(self, batch)


class Skipping(split.Model):
    def training_step(self, batch):
        loss = super().training_step(batch)
        return None if toy.rank() else loss


class OnItsOwnMesh(split.Model):
    def configure_model(self):
        fully_shard(self.net, mesh=init_device_mesh("cpu", (2,)))


class Masked(split.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(2, dtype=torch.bool, device="meta"))


class Counting(split.Net):
    def __init__(self, change):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))
        self.change = change

    def forward(self, inputs):
        outputs = super().forward(inputs + self.count)
        if self.change == "assign":
            self.count = self.count + 1
        elif self.change == "draw":
            return outputs * random.random()
        else:
            self.count.add_(1)
        return outputs


class NormedInside(split.Net):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        block = self.blocks[0]
        return self.last(block.down(block.up(self.first(inputs)) * self.scale))


class Copying(split.Model):
    def on_train_start(self):
        copy.deepcopy(self)


def inside(kind, **settings):
    return split.settings(kind, model_parallel=settings)


UNEVEN = {"net.first": "colwise", "net.last": "rowwise"}
UNPAIRED = {"net.blocks.0.down": "rowwise", "net.last": "colwise"}
MISTAKES = {
    "names no module of the model. Did you mean 'net.first'": (
        inside("tensor", plan={"net.frist": "colwise"}),
        split.Model,
    ),
    "33 outputs, which 2 workers do not divide": (
        inside("tensor", plan=UNEVEN),
        split.Model,
    ),
    "no rowwise layer follows": (
        inside("tensor", plan=UNPAIRED),
        split.Model,
    ),
    "it is a LayerNorm": (inside("tensor", plan={"net.blocks.*.norm": "rowwise"}), split.Model),
    "splits none of the model's parameters": (inside("tensor", plan=None), split.Model),
    "'Layer', which names no module": (inside("sharded", blocks="Layer"), split.Model),
    "Name its members": (inside("sharded", blocks="net.blocks"), split.Model),
    "must be on device_mesh['data_parallel']": (inside("sharded"), OnItsOwnMesh),
    "manual optimization": (inside("sharded"), Manual),
    "Only some of the workers": (inside("sharded"), Skipping),
    "net.scale was built on the meta device": (inside("sharded"), partial(split.Model, Uninitialised)),
    "LBFGS": (inside("sharded"), partial(split.Model, optimizer=torch.optim.LBFGS)),
    "Adafactor": (inside("tensor"), partial(split.Model, optimizer=torch.optim.Adafactor)),
    "net.mask was built on the meta device": (inside("sharded"), partial(split.Model, Masked)),
    "net.scale is not split, but its gradient differs": (inside("tensor"), partial(split.Model, NormedInside)),
    "assigns to the buffer count": (inside("pipeline"), partial(split.Model, Counting, change="assign")),
    "net.count changes in forward": (inside("pipeline"), partial(split.Model, Counting, change="add")),
    "Python's or NumPy's generator": (inside("pipeline"), partial(split.Model, Counting, change="draw")),
    "cannot be copied": (inside("pipeline"), Copying),
    "names 3 modules": (inside("pipeline", split_points="net.blocks.*"), split.Model),
    "leaves stage 0 no parameters": (inside("pipeline", split_points="net.first"), split.Model),
    "names no function": (inside("pipeline", loss="mean_error"), split.Model),
    "get the loss from pipeline_loss": (inside("pipeline"), Unchanged),
    "is used in stage 1, but is defined in stage 0": (inside("pipeline"), partial(split.Model, Disordered)),
    "must not branch": (inside("pipeline"), partial(split.Model, Branching)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_models(message):
    config, model = MISTAKES[message]
    assert all(message in each for each in messages(2, split.train, "trainer", config, model=model))


def test_a_callback_that_averages_weights():
    trainer = toy.trainer(split.settings("sharded"), callbacks=[StochasticWeightAveraging(0.1)])
    with pytest.raises(ValueError, match="does not work with StochasticWeightAveraging"):
        trainer.fit(split.Model(), DataLoader(toy.data()))


def test_hosts_of_unequal_size():
    found = messages(4, split.train, "fabric", HYBRID, variables=on_hosts(1, 1, 2))
    assert all("layouts differ" in each for each in found)


def sharded_by_rank(kind):
    sampler = DistributedSampler(toy.data(), 2, toy.rank())
    toy.trainer(split.settings(kind), max_epochs=1).fit(split.Model(), DataLoader(toy.data(), 2, sampler=sampler))


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_workers_of_one_replica_with_different_batches(kind):
    assert all("have different batches" in each for each in messages(2, sharded_by_rank, kind))


def forward_on_one_worker(kind):
    model = split.Model()
    trainer = DistributedTrainer(model, model.configure_optimizers(), split.settings(kind))
    if trainer.executor.is_master:
        with torch.no_grad():
            model(toy.data()[:][0])
    trainer.barrier_sync()


@pytest.mark.parametrize("kind", split.KINDS)
def test_a_forward_pass_on_one_worker_fails_at_once(kind):
    assert all("disagree on the next collective" in each for each in messages(2, forward_on_one_worker, kind))


def in_two_layouts(second):
    toy.trainer(split.settings("sharded"), max_steps=1).fit(model := split.Model(), DataLoader(toy.data(), 2))
    toy.trainer(second, max_steps=1).fit(model, DataLoader(toy.data(), 2))


@pytest.mark.parametrize(("second", "message"), [({}, "each needs a whole model"), (inside("tensor"), "split before")])
def test_a_model_that_is_split_already(second, message):
    assert all(message in each for each in messages(2, in_two_layouts, second))
