"""What hand-written loops do to their gradients, on a weight whose gradient is its input."""

import copy
import itertools

import pytest
import torch
import toy
from awkward_models import Awkward, Lookup, decaying, plain_sgd, sparse_adam
from gan import gan_in_one_process, train_gan
from harness import messages, run_workers
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from toy import assert_match, combined, data, one_process, rank

from lightning_distrain import DistributedDataParallel

PLAIN_MEAN = {"outer_lr": 1, "outer_momentum": 0, "inner_lr_scale": 1}


def zero_weight():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    return net


def set_up(settings=None, scaler=None):
    model = DistributedDataParallel(zero_weight(), settings)
    return model, model.setup_optimizer(torch.optim.SGD(model.parameters(), lr=1), scaler)


def slope(model, value):
    return model(torch.full((1, 1), float(value))).sum()


def gradients_of_steps(settings, steps, keeps):
    model, optimizer = set_up(settings)
    kept, addresses, in_the_way = [], [], []
    for step in range(steps):
        optimizer.zero_grad()
        in_the_way += [torch.empty(1) for _ in range(50)]  # They would take memory that had really been freed.
        slope(model, step + 2 * rank()).backward()
        addresses.append(model.module.weight.grad.data_ptr())
        kept += [model.module.weight.grad.numpy()] * keeps
        optimizer.step()
    return [each.item() for each in kept], len(set(addresses)), model.module.weight.item()


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical", "parameter_server"])
def test_a_gradient_that_the_loop_keeps_is_not_overwritten(strategy):
    results = run_workers(2, gradients_of_steps, {"sync_strategy": strategy}, 4, True)
    assert results == [([1, 2, 3, 4], 4, -10)] * 2


def test_the_memory_of_cleared_gradients_is_used_again():
    for _, addresses, weight in run_workers(2, gradients_of_steps, {}, 40, False, strategy="all_reduce"):
        assert weight == -sum(range(1, 41))
        assert addresses <= 10  # Not 1: on a busy core, a transfer's thread may let go only after the next step begins.


def small_gradients(set_to_none):
    model, optimizer = set_up({"compression_threshold": 1})
    for _ in range(12):
        slope(model, 0.25).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return model.module.weight.item()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clipping_a_gradient_that_waits_in_the_residual_does_not_discard_it(set_to_none):
    assert run_workers(2, small_gradients, set_to_none) == [-3, -3]


def skip_and_clip(scaled):
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    model, optimizer = set_up(scaler=scaler)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        if (step, rank()) != (1, 1):
            scaler.scale(slope(model, 10)).backward()
        if scaled:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer) if scaled else optimizer.step()
        scaler.update()
    return model.module.weight.item()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_worker_that_skipped_backward_applies_the_clipped_gradient(scaled):
    assert run_workers(2, skip_and_clip, scaled) == [pytest.approx(-3)] * 2


def skip_a_local_step(front_end):
    scaler, settings = torch.amp.GradScaler("cpu", init_scale=8), {"sync_frequency": 3, "local_steps": PLAIN_MEAN}
    if front_end == "fabric":
        fabric, net = toy.fabric(settings, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]), zero_weight()
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=1))
    else:
        model, optimizer = set_up(settings, scaler)
    for step in range(3):
        optimizer.zero_grad()
        if (step, rank()) != (1, 1):
            scaler.scale(slope(model, 1)).backward() if front_end == "plain" else fabric.backward(slope(model, 1))
        if front_end == "fabric":
            fabric.clip_gradients(model, optimizer, max_norm=10)
            optimizer.step()
        else:
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    return model.module.weight.item(), scaler.get_scale()


@pytest.mark.parametrize("front_end", ["plain", "fabric"])
def test_a_scaler_lets_a_worker_skip_a_local_step(front_end):
    assert run_workers(2, skip_a_local_step, front_end) == [(pytest.approx(-(3 * 3 + 2 * 2) / 5), 8)] * 2


def skip_after_a_discarded_pass(set_to_none):
    model, optimizer = set_up()
    slope(model, 100).backward()
    optimizer.zero_grad(set_to_none)
    if rank() == 0:
        slope(model, 2).backward()
    optimizer.step()
    return model.module.weight.item()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_discarded_pass_does_not_excuse_a_worker_from_the_next_exchange(set_to_none):
    assert run_workers(2, skip_after_a_discarded_pass, set_to_none) == [-2, -2]


def stray_backward():
    model, _ = set_up()
    slope(model.module if rank() else model, 1).backward()


def test_a_backward_pass_on_one_worker_is_not_averaged_into_training():
    assert all("worker 1 is after [0] optimizer steps, in a pass that" in each for each in messages(2, stray_backward))


class Saliency(toy.Module):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.net(data().tensors[0]).sum().backward()


def fit_with_saliency():
    module = Saliency()
    toy.trainer(max_epochs=2).fit(module, DataLoader(data(), 2))
    return toy.weights(module)


def test_in_trainer_a_backward_pass_outside_the_step_stays_on_its_worker():
    assert_match(run_workers(2, fit_with_saliency), one_process(combined(data(), 4)))


def read_ahead():
    model, optimizer = set_up()
    batches = iter(model.setup_dataloader(DataLoader(torch.ones(7, 1), 1)))
    while window := list(itertools.islice(batches, 2)):
        for batch in window:
            model(batch).sum().backward()
        optimizer.step()


def test_reading_ahead_into_a_stand_in_is_refused():
    assert all("reads ahead" in each for each in messages(2, read_ahead))


def masked_by_a_later_hook():
    model, optimizer = set_up()
    model.module.weight.register_post_accumulate_grad_hook(lambda weight: (weight.grad.mul_(0.5), None)[1])
    for _ in range(3):
        optimizer.zero_grad()
        slope(model, 2).backward()
        optimizer.step()
    return model.module.weight.item()


def test_the_users_own_gradient_hook_takes_effect():
    assert run_workers(2, masked_by_a_later_hook) == [-3, -3]


def edit_between_passes(how):
    model, optimizer = set_up()
    with model.no_sync():
        slope(model, 100 + 100 * rank()).backward()
    grad = model.module.weight.grad
    grad.data.zero_() if how == "cleared" else grad.mul_(0.5)
    slope(model, 1).backward()
    optimizer.step()
    return model.module.weight.item()


@pytest.mark.parametrize(("how", "weight"), [("cleared", -1), ("halved", -76)])
def test_edits_to_an_unsynchronised_gradient_count(how, weight):
    assert run_workers(2, edit_between_passes, how) == [weight] * 2


def copy_the_model():
    model, _ = set_up()
    model.setup_dataloader(DataLoader(torch.ones(4, 1)))
    twin = copy.deepcopy(model)
    slope(twin, rank()).backward()
    return twin.module.weight.grad.item()


def test_a_copy_is_an_ordinary_module():
    assert run_workers(2, copy_the_model) == [0, 1]


class Ones(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(4, 1))


def skip_the_first_batch():
    model, optimizer = set_up({"gradient_accumulation_steps": 2})
    for index, batch in enumerate(model.setup_dataloader(DataLoader(Ones()))):
        if index or not rank():
            model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.module.weight.item()


def test_a_held_step_without_backward_keeps_its_worker_in_the_epoch():
    assert run_workers(2, skip_the_first_batch) == [-2, -2]


def in_nccls_order(function, *args, **kwargs):
    """Every bucket leaves before the header, as it does on GPUs."""
    from lightning_distrain.gradients.reducer import Reducer

    Reducer.starts_before_header = property(lambda _: True, lambda *_: None)
    return function(*args, **kwargs)


def awkward():
    return Awkward("branches")


def sparse():
    return Lookup(tied=False)


def sparse_and_dense():
    return Lookup(tied=True)


@pytest.mark.parametrize(
    ("net", "optimizer"), [(awkward, decaying), (sparse, sparse_adam), (sparse_and_dense, plain_sgd)]
)
def test_the_order_for_gpus_gives_the_same_weights(net, optimizer):
    results = run_workers(2, in_nccls_order, toy.train, "plain", net=net, optimizer=optimizer)
    assert_match(results, one_process(combined(data(), 4), net(), optimizer), 1e-8)


def test_the_order_for_gpus_with_two_optimizers():
    settings = {"max_grad_norm": 0.4, "warmup_steps": 3, "gradient_accumulation_steps": 3}
    assert_match(run_workers(2, in_nccls_order, train_gan, "trainer", settings), gan_in_one_process(3))
