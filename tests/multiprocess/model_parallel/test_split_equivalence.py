"""Each way of splitting a model gives the weights of one process on the same data."""

import copy
from collections import OrderedDict
from functools import partial

import local_rule
import mortal
import pytest
import split
import torch
import toy
from harness import run_alone, run_hosts, run_workers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_distrain import Compressor

EVERYTHING = {"max_grad_norm": 0.5, "warmup_steps": 3, "gradient_accumulation_steps": 2, "lr_scaling": "linear"}


@pytest.mark.parametrize("front_end", split.FRONT_ENDS)
@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.parametrize("hybrid", [False, True], ids=["alone", "hybrid"])
@pytest.mark.slow_grid
def test_with_clipping_warm_up_and_accumulation(front_end, kind, hybrid):
    """The last step has a short batch on some workers, and none on others."""
    workers = 4 if hybrid else 2
    size, config = split.data_size(kind, workers), split.settings(kind, hybrid, **EVERYTHING)
    results = run_workers(workers, split.train, front_end, config, samples=29, batch=4)
    expected = split.one_process(toy.combined(toy.data(29), 8 * size), clip=0.5, multiplier=toy.warm_up(3, size))
    toy.assert_match(results, expected, 1e-9)


each_kind = pytest.mark.parametrize("kind", split.KINDS)


@pytest.mark.parametrize("kind", split.KINDS)
def test_on_two_hosts_a_group_is_a_host(kind):
    config = split.settings(kind, hybrid=True, model_parallel={"group_size": None}, sync_strategy="parameter_server")
    expected = split.one_process(toy.combined(toy.data(21), 2 * split.data_size(kind, 4)))
    toy.assert_match(run_hosts((2, 2), split.train, "trainer", config), expected, 1e-9)


@pytest.mark.slow
def test_four_shards_of_which_some_are_empty():
    results = run_workers(4, split.train, "fabric", split.settings("sharded", max_grad_norm=0.5))
    toy.assert_match(results, split.one_process(toy.combined(toy.data(21), 8), clip=0.5), 1e-9)


def test_three_stages():
    config = split.settings("pipeline", model_parallel={"split_points": "net.blocks.1, net.last", "micro_batches": 4})
    results = run_workers(3, split.train, "coordinator", config, batch=7, samples=23)
    toy.assert_match(results, split.one_process(toy.combined(toy.data(23), 7)), 1e-9)


def clipped_by_fabric(config):
    fabric, model = toy.fabric(config), split.Model()
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    norms = []
    for batch in fabric.setup_dataloaders(DataLoader(toy.data(8), 4)):
        optimizer.zero_grad(set_to_none=False)
        fabric.backward(split.loss_of(wrapped, batch, fabric.strategy))
        norms.append(float(fabric.clip_gradients(wrapped, optimizer, max_norm=0.5)))
        optimizer.step()
    fabric.save("end.ckpt", {"state_dict": wrapped})
    return norms[0], split.saved_weights("end.ckpt")


@each_kind
def test_lightnings_own_clipping_uses_the_whole_models_norm(kind):
    config, size = split.settings(kind), split.data_size(kind, 2)
    results = run_workers(2, split.train, "trainer", config, gradient_clip_val=0.5)
    toy.assert_match(results, split.one_process(toy.combined(toy.data(21), 2 * size), clip=0.5), 1e-9)

    batches, model = toy.combined(toy.data(8), 4 * size, epochs=1), split.Model()
    toy.loss_of(model, batches[0]).backward()
    norms, weights = zip(*run_workers(2, clipped_by_fabric, config), strict=True)
    assert norms == pytest.approx([float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1))] * 2)
    toy.assert_match(weights, split.one_process(batches, clip=0.5), 1e-9)


@each_kind
@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.slow_grid
def test_local_steps_between_replicas_equal_their_simulation(kind, overlap):
    local = {
        "sync_frequency": 3,
        "local_steps": {"outer_lr": 0.8, "outer_momentum": 0.5, "overlap": overlap, "inner_lr_scale": 1},
    }
    results = run_workers(
        4, split.train, "trainer", split.settings(kind, hybrid=True, max_grad_norm=0.5, **local), samples=24
    )
    size = split.data_size(kind, 4)
    subgroups = [[0, 1], [2, 3]] if kind == "sharded" else None
    expected = local_rule.simulate(
        local_rule.shares(24, size), local, subgroups, split.adam, clip=0.5, net=lambda: split.Model().net
    )
    toy.assert_match(results, expected, 1e-9)


def compressed(config):
    loader, step, save, trainer = split.set_up("coordinator", config, split.Model(), DataLoader(toy.data(32), 2))
    for batch in [*loader, *loader]:
        step(batch)
    save("end.ckpt")
    parts = trainer.model._engine.replica.groups[0].parameters
    return (
        {name: each.data.clone() for name, each in parts.items()},
        trainer.get_metrics(),
        split.saved_weights("end.ckpt"),
    )


@each_kind
@pytest.mark.parametrize("compressor", ["quantize", "powersgd", "topk"])
@pytest.mark.slow_grid
def test_compression_between_replicas_keeps_them_equal_and_learns(kind, compressor):
    config = split.settings(kind, hybrid=True, compressor=compressor)
    parts, metrics, weights = zip(*run_hosts((2, 2), compressed, config), strict=True)
    toy.assert_identical(parts[0::2])
    toy.assert_identical(parts[1::2])
    assert all(each.residual_norm > 0 for each in metrics)
    start, exact = (
        toy.weights(split.Model()),
        split.one_process(toy.combined(toy.data(32), 2 * split.data_size(kind, 4))),
    )
    assert 0 < toy.distance(weights[0], exact) < toy.distance(start, exact)


class Rounding(Compressor):
    """Entry by entry, so it does not matter how a tensor is cut."""

    min_elements = 1

    def encode(self, tensor):
        return (tensor * 50).round().flatten()

    def decode(self, payload, like):
        return payload.view_as(like) / 50


@each_kind
def test_compression_of_parts_equals_that_of_whole_replicas(kind):
    batch = 2 if kind == "sharded" else 4
    # A sharded replica has two neighbouring samples of every four.
    order = [index + (0, 1, -1, 0)[index % 4] for index in range(24)] if kind == "sharded" else None
    parts = run_workers(4, split.train, "fabric", split.settings(kind, True, compressor=Rounding()), 24, batch)
    wholes = run_workers(2, split.train, "fabric", {"compressor": Rounding()}, 24, 4, sampler=order)
    toy.assert_match(parts, wholes[0], 1e-6)
    assert toy.distance(parts[0], split.one_process(toy.combined(toy.data(24), 8))) > 0.01


class Tied(nn.Module):
    """Also with a frozen layer, an unused one, and an operation in place on a block's output."""

    def __init__(self):
        super().__init__()
        self.first, self.unused = nn.Linear(32, 32, bias=False), nn.Linear(3, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(OrderedDict(up=nn.Linear(32, 8), tanh=nn.Tanh(), down=nn.Linear(8, 32))) for _ in range(2)
        )
        self.blocks[0].up.requires_grad_(False)
        self.last = nn.Linear(32, 32, bias=False)
        self.last.weight = self.first.weight

    def forward(self, inputs):
        hidden = self.first(inputs).unsqueeze(1)
        for block in self.blocks:
            hidden = block(hidden).relu_()
        return self.last(hidden)[:, 0, :2]


@each_kind
@pytest.mark.parametrize("hybrid", [False, True], ids=["alone", "hybrid"])
@pytest.mark.slow_grid
def test_tied_frozen_and_unused_parameters(kind, hybrid):
    model, workers = partial(split.Model, Tied), 4 if hybrid else 2
    results = run_workers(workers, split.train, "trainer", split.settings(kind, hybrid, max_grad_norm=0.1), model=model)
    expected = split.one_process(toy.combined(toy.data(21), 2 * split.data_size(kind, workers)), model, clip=0.1)
    toy.assert_match(results, expected, 1e-9)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(32, 2), nn.Linear(32, 2)

    def forward(self, inputs):
        return torch.stack([(self.left if row[0] > 0 else self.right)(row) for row in inputs])


def test_a_sharded_layer_that_only_some_workers_use():
    model = partial(split.Model, Routed)
    results = run_workers(2, split.train, "fabric", split.settings("sharded"), batch=1, model=model)
    toy.assert_match(results, split.one_process(toy.combined(toy.data(21), 2), model), 1e-9)


class Configured(split.Model):
    """As written for Lightning's ModelParallelStrategy."""

    def configure_model(self):
        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            for block in self.net.blocks:
                parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if (mesh := self.device_mesh["data_parallel"]).size() > 1:
            for block in self.net.blocks:
                fully_shard(block, mesh=mesh)
            fully_shard(self.net, mesh=mesh)


@pytest.mark.parametrize("kind", ["sharded", "tensor"])
def test_a_module_that_splits_itself_in_configure_model(kind):
    config = split.settings(kind, hybrid=True, model_parallel={"plan": None}, max_grad_norm=0.5)
    expected = split.one_process(toy.combined(toy.data(21), 2 * split.data_size(kind, 4)), clip=0.5)
    toy.assert_match(run_workers(4, split.train, "trainer", config, model=Configured), expected, 1e-9)


def from_meta(config):
    torch.manual_seed(toy.rank())
    fabric = toy.fabric(config)
    with fabric.init_module(empty_init=True):
        model = split.Model()
    assert all(each.is_meta for each in model.parameters())
    wrapped = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(model.configure_optimizers())
    fabric.save("start.ckpt", {"state_dict": wrapped})
    for batch in fabric.setup_dataloaders(DataLoader(toy.data(8), 8)):
        fabric.backward(split.loss_of(wrapped, batch, fabric.strategy))
        optimizer.step()
    fabric.save("end.ckpt", {"state_dict": wrapped})
    return split.saved_weights("start.ckpt"), split.saved_weights("end.ckpt")


def test_a_model_from_the_meta_device_starts_alike_in_every_layout_and_trains():
    starts, ends = zip(*(run_workers(2, from_meta, split.settings(kind))[0] for kind in split.KINDS), strict=True)
    toy.assert_identical(starts)
    rows = starts[0]["blocks.0.up.weight"]
    assert len(rows.unique()) == rows.numel()
    assert float(rows.std()) == pytest.approx((3 * 33) ** -0.5, rel=0.1)
    (net := split.Net().double()).load_state_dict(starts[0])
    for weights in ends:
        torch.testing.assert_close(weights, toy.one_process([toy.data(8)[:]], copy.deepcopy(net), split.adam))


class Evaluated(split.Model):
    def __init__(self):
        super().__init__()
        self.count = SumMetric()

    def validation_step(self, batch):
        self.count.update(len(batch[0]))
        self.log("samples", self.count)
        self.log("loss", toy.loss_of(self, batch), sync_dist=True, on_step=True, on_epoch=True)
        self.log("summed", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])


def evaluate(config, samples):
    model, trainer = Evaluated(), toy.trainer(config, max_epochs=1, num_sanity_val_steps=2)
    trainer.validate(model, DataLoader(toy.data(samples), 2), verbose=False)
    trainer.fit(model, DataLoader(toy.data(8), 2), DataLoader(toy.data(samples), 2))
    (results,) = trainer.validate(model, DataLoader(toy.data(samples), 2), verbose=False)
    predictions = trainer.predict(model, DataLoader(toy.data(samples), 2))
    return results, predictions, trainer.strategy.executor.mesh_place


@each_kind
@pytest.mark.parametrize("samples", [1, 9])
@pytest.mark.slow_grid
def test_evaluation_on_uneven_shares_counts_each_sample_once(kind, samples):
    size, model = split.data_size(kind, 4), split.Model()
    toy.one_process(toy.combined(toy.data(8), 2 * size, epochs=1), model, split.adam)
    outputs = model(toy.data(samples)[:][0]).detach()
    for rank, (results, predictions, place) in enumerate(
        run_workers(4, evaluate, split.settings(kind, hybrid=True), samples)
    ):
        assert (place.replica, place.replicas, place.part, place.parts) == (rank // 2, 2, rank % 2, 2)
        assert (place.data_rank, place.data_size) == (rank * size // 4, size)
        assert results["samples"] == results["summed"] == samples
        assert results["loss_epoch"] == pytest.approx(float(toy.loss_of(model, toy.data(samples)[:]).detach()))
        torch.testing.assert_close(torch.cat(predictions or [outputs[:0]]), outputs[place.data_rank :: size])


def with_a_bad_batch(config):
    loader, step, save, _ = split.set_up("coordinator", config, model := split.Model(), DataLoader(toy.data(12), 2))
    updated = []
    for index, batch in enumerate(loader):
        hook = model.net.first.bias.register_post_accumulate_grad_hook(partial(spoil, index == 1 and toy.rank() == 0))
        updated.append(step(batch))
        hook.remove()
    save("end.ckpt")
    return updated[:3], split.saved_weights("end.ckpt")


def spoil(is_due, parameter):
    if is_due:
        parameter.grad.mul_(torch.nan)


@each_kind
def test_all_parts_skip_a_step_whose_gradient_is_not_finite_in_one(kind):
    updated, weights = zip(*run_workers(2, with_a_bad_batch, split.settings(kind)), strict=True)
    assert updated == ([True, False, True],) * 2
    first, _, *rest = toy.combined(toy.data(12), 2 * split.data_size(kind, 2), epochs=1)
    toy.assert_match(weights, split.one_process([first, *rest]), 1e-9)


def in_bfloat16(config):
    model = split.Model().float()
    trainer = toy.trainer(config, max_epochs=2, precision="bf16-mixed")
    trainer.fit(model, DataLoader(toy.data(16, torch.float32), 4))
    trainer.save_checkpoint("end.ckpt")
    return split.saved_weights("end.ckpt")


@each_kind
def test_mixed_precision(kind):
    exact = split.one_process(toy.combined(toy.data(16), 4 * split.data_size(kind, 2)))
    weights = run_workers(2, in_bfloat16, split.settings(kind))[0]
    assert 1e-5 < toy.distance(weights, exact) < 0.1 * toy.distance(toy.weights(split.Model()), exact)


def measured(config):
    loader, step, _, trainer = split.set_up("coordinator", config, split.Model(), DataLoader(toy.data(32), 2))
    trainer.enable_profiling()
    step(next(iter(loader)))
    norm = trainer.get_metrics().grad_norm_after
    for batch in loader:
        step(batch)
    return norm, trainer.get_metrics(), trainer.get_profiling_report()


@each_kind
def test_metrics_are_of_the_whole_job(kind):
    size, model = split.data_size(kind, 4), split.Model()
    toy.loss_of(model, toy.data(2 * size)[:]).backward()
    results = run_hosts((2, 2), measured, split.settings(kind, hybrid=True))
    for norm, metrics, report in results:
        assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)))
        assert len(metrics.workers) == len(report.workers) == 4
        assert report.samples_per_second * report.step_seconds == pytest.approx(2 * size, rel=0.3)
        assert kind in str(report)
    sent = sum(metrics.bytes_raw / metrics.steps for _, metrics, _ in results[:2])
    whole = sum(each.nbytes for each in model.parameters())
    assert sent == whole or (kind == "tensor" and whole < sent < 1.2 * whole)


def in_a_notebook(config):
    mortal.as_in_a_notebook()
    trainer = toy.trainer(config | {"num_workers": 4}, max_epochs=2)
    trainer.fit(model := Evaluated(), DataLoader(toy.data(21), 2))
    return toy.weights(model), torch.cat(trainer.predict(model, DataLoader(toy.data(9), 2)))


@each_kind
@pytest.mark.slow
def test_a_notebook_gets_the_whole_model_back(kind):
    weights, predictions = run_alone(in_a_notebook, split.settings(kind, hybrid=True))
    model = split.Model()
    expected = toy.one_process(toy.combined(toy.data(21), 2 * split.data_size(kind, 4)), model, split.adam)
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(predictions, model(toy.data(9)[:][0]))
