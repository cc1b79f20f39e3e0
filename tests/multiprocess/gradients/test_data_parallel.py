"""The gradient exchange, on models that make it hard."""

import copy
import itertools
from functools import partial

import pytest
import torch
import toy
from awkward_models import Awkward, Lookup, decaying, plain_sgd, sparse_adam
from harness import messages, run_alone, run_workers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from toy import FRONT_ENDS, assert_identical, assert_match, combined, data, one_process, rank, train

from lightning_distrain import DistributedDataParallel
from lightning_distrain.averaging.checksums import checksums

COMPRESSION = [{}, {"compression_threshold": 1e-300}]  # The second takes the encoded path and loses nothing.
both_paths = pytest.mark.parametrize("settings", COMPRESSION, ids=["dense", "encoded"])


@both_paths
@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("kind", ["tied", "branches", "reentrant", "non_reentrant", "late"])
@pytest.mark.slow_grid
def test_awkward_models(front_end, kind, settings):
    results = run_workers(3, train, front_end, settings, net=partial(Awkward, kind), optimizer=decaying)
    assert_match(results, one_process(combined(data(), 6), Awkward(kind), decaying))


class SometimesTwice(Awkward):
    def forward(self, x):
        """Per sample, so that one process does the same. A hook fires again after its bucket has left."""
        rows = []
        for sample in x:
            hidden = self.first(sample)
            if sample[1] > 0.5:
                hidden = checkpoint(self.middle, hidden, use_reentrant=True)
            rows.append(self.last(checkpoint(self.middle, self.never(self.other(hidden)), use_reentrant=True)))
        return torch.stack(rows)


def single_samples():
    return DataLoader(data(), 1)


@both_paths
def test_a_gradient_that_arrives_after_its_bucket_has_left(settings):
    first_inputs = data().tensors[0][:, 1]
    assert first_inputs[:2].max() < 0.5 < first_inputs.max()
    results = run_workers(2, train, "plain", settings, single_samples, partial(SometimesTwice, ""), decaying)
    assert_match(results, one_process(combined(data(), 2), SometimesTwice(""), decaying))


def bytes_sent_before_the_last_gradient():
    net = Awkward("tied")
    net.never.requires_grad_(False)
    model, seen = DistributedDataParallel(net), []
    net.first.weight.register_hook(lambda _: seen.append(model.executor.traffic.bytes_sent - start))
    for batch in DataLoader(data(4), 2):
        start = model.executor.traffic.bytes_sent
        model.backward(toy.loss_of(model, batch))
    return seen


def test_buckets_leave_during_backward_in_the_order_learnt():
    first_pass, second_pass = run_workers(2, bytes_sent_before_the_last_gradient)[0]
    assert first_pass == 0
    assert second_pass > 400 * 400 * 8


def test_find_unused_parameters_false_names_the_parameter():
    for message in messages(2, train, "trainer", {"find_unused_parameters": False}, net=partial(Awkward, "tied")):
        assert "no gradient for never.weight, never.bias" in message.replace("net.", "")


def test_find_unused_parameters_false_accepts_a_stand_in_batch():
    results = run_workers(2, train, "trainer", {"find_unused_parameters": False}, partial(DataLoader, data(5), 2))
    assert_match(results, one_process(combined(data(5), 4)))


@pytest.mark.parametrize("settings", [{}, {"gradient_accumulation_steps": 2}, {"compression_threshold": 1e-300}])
@pytest.mark.parametrize(("tied", "optimizer"), [(False, sparse_adam), (True, plain_sgd)])
def test_sparse_gradients(settings, tied, optimizer):
    results = run_workers(2, train, "trainer", settings, net=partial(Lookup, tied), optimizer=optimizer)
    batch_size = 4 * settings.get("gradient_accumulation_steps", 1)
    assert_match(results, one_process(combined(data(), batch_size), Lookup(tied), optimizer), 1e-8)


def clip_a_sparse_gradient():
    net = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
    model = DistributedDataParallel(net, {"max_grad_norm": 1})
    optimizer = model.setup_optimizer(torch.optim.SGD(net.parameters(), lr=1))
    model.backward(model(torch.tensor([rank()])).sum() * (6, 8)[rank()])
    optimizer.step()
    return net.weight.detach().flatten()


def test_clipping_a_sparse_gradient():
    assert_match(run_workers(2, clip_a_sparse_gradient), torch.tensor([-0.6, -0.8, 0, 0]), 1e-5)


class WithBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.norm = toy.network(), nn.BatchNorm1d(2).double()
        self.register_buffer("constant", torch.full((100_000,), float(rank())))
        self.register_buffer("seen", torch.zeros(32, dtype=torch.float64))

    def forward(self, x):
        self.seen.data.add_(x.sum(0))
        return self.norm(self.net(x))


def train_with_buffers():
    model = DistributedDataParallel(WithBuffers())
    optimizer = model.setup_optimizer(plain_sgd(model.parameters()))
    start = model.executor.traffic.bytes_sent
    for batch in model.setup_dataloader(DataLoader(data(), 4)):
        optimizer.zero_grad()
        loss = toy.loss_of(model, batch)
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
    return toy.weights(model.module), model.executor.traffic.bytes_sent - start


def test_changing_buffers_follow_worker_zero_and_constant_ones_are_not_sent():
    states, sent = zip(*run_workers(2, train_with_buffers), strict=True)
    assert_identical(states)
    torch.testing.assert_close(states[1]["seen"], data().tensors[0][::2].sum(0))
    assert states[1]["norm.num_batches_tracked"] == 3
    assert not states[1]["constant"].any()
    assert sent[0] < 400_000


def sync_parameters():
    net = nn.Linear(1, 1)
    nn.init.constant_(net.weight, rank())
    model = DistributedDataParallel(net)
    at_start = toy.weights(net)
    nn.init.constant_(net.weight, 5 + rank())
    model.sync_parameters()
    return at_start, net.weight.item()


def test_workers_start_equal_and_sync_parameters_makes_them_equal_again():
    results = run_workers(3, sync_parameters)
    assert_identical(results)
    assert results[2][1] == 5


def backward_results():
    net = toy.network()
    model = DistributedDataParallel(net, {"gradient_accumulation_steps": 2})
    optimizer, returned, updated = model.setup_optimizer(plain_sgd(net.parameters())), [], []
    for batch in model.setup_dataloader(DataLoader(data(8), 2)):
        returned.append(model.backward(toy.loss_of(model, batch)))
        optimizer.step()
        optimizer.zero_grad()
        updated.append(model.did_update)
    return returned, updated


def test_backward_returns_the_average_or_none():
    net = toy.network()
    toy.loss_of(net, data(8).tensors).backward()
    for (held, gradients), updated in run_workers(2, backward_results):
        assert held is None
        assert updated == [False, True]
        torch.testing.assert_close(gradients, {name: entry.grad for name, entry in net.named_parameters()})


def hand_accumulation(front_end, settings, style):
    net = toy.network()
    if front_end == "fabric":
        fabric = toy.fabric(settings)
        model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
        loader, no_sync = fabric.setup_dataloaders(DataLoader(data(), 2)), lambda: fabric.no_backward_sync(model)
    else:
        model, optimizer, loader, *_ = toy.set_up(
            "plain", settings, net, toy.sgd(net.parameters()), DataLoader(data(), 2)
        )
        no_sync = model.no_sync
    for index, batch in enumerate(itertools.chain(loader, loader)):
        with no_sync() if style == "never" or (style == "last" and index % 3 < 2) else torch.enable_grad():
            (toy.loss_of(model, batch) / 3).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=style != "each")
    return toy.weights(net)


@both_paths
@pytest.mark.parametrize("front_end", ["fabric", "plain"])
@pytest.mark.parametrize("style", ["last", "each", "never"])
def test_accumulation_by_hand_whichever_passes_are_synchronised(front_end, settings, style):
    assert_match(run_workers(2, hand_accumulation, front_end, settings, style), one_process(combined(data(), 12)))


def cleared_in_the_middle(set_to_none):
    model = DistributedDataParallel(toy.network())
    optimizer, (inputs, targets) = model.setup_optimizer(toy.sgd(model.parameters())), data(4).tensors
    with model.no_sync():
        model(inputs).sum().backward()
    optimizer.zero_grad(set_to_none)
    toy.loss_of(model, (inputs[rank() :: 2], targets[rank() :: 2])).backward()
    optimizer.step()
    return toy.weights(model.module)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_what_no_sync_has_added(set_to_none):
    assert_match(run_workers(2, cleared_in_the_middle, set_to_none), one_process([data(4).tensors]))


def with_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    outputs = model(inputs)
    (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    return nn.functional.mse_loss(outputs, batch[1]) + slope.square().sum(1).mean()


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_gradient_penalty(front_end):
    assert_match(
        run_workers(2, train, front_end, loss=with_penalty), one_process(combined(data(), 4), loss=with_penalty)
    )


def compiled(front_end):
    net = toy.network()
    if front_end == "trainer":
        toy.trainer(max_epochs=2).fit(torch.compile(toy.Module(net), backend="aot_eager"), DataLoader(data(), 2))
    else:
        train(front_end, net=lambda: torch.compile(net, backend="aot_eager", fullgraph=True))
    return toy.weights(net)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_torch_compile(front_end):
    assert_match(run_workers(2, compiled, front_end), one_process(combined(data(), 4)))


def channels_last():
    torch.manual_seed(0)
    return nn.Sequential(nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 2, 4), nn.Flatten()).to(
        torch.float64, memory_format=torch.channels_last
    )


@both_paths
def test_channels_last(settings):
    results = run_workers(2, train, "plain", settings, net=channels_last)
    assert_match(results, one_process(combined(data(), 4), channels_last()))


def after_a_failed_backward():
    model = DistributedDataParallel(toy.network())
    optimizer = model.setup_optimizer(toy.sgd(model.parameters()))
    handle = model.module[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        toy.loss_of(model, data(4).tensors).backward()
    handle.remove()
    toy.loss_of(model, data(4).tensors).backward()
    optimizer.step()
    return toy.weights(copy.deepcopy(model).module)


def test_a_backward_that_raised_leaves_nothing_behind():
    assert_match(run_workers(2, after_a_failed_backward), one_process([data(4).tensors]))


def differing(what):
    own = rank()
    net = nn.Sequential(
        nn.Linear(2, 2), nn.Linear(2, 2 + own * (what == "shape")), *[nn.PReLU()] * own * (what == "layers")
    )
    net[0].bias.requires_grad_(what != "frozen" or not own)
    model = DistributedDataParallel(net, {"warmup_steps": own if what == "settings" else 0})
    net[0].weight.requires_grad_(not own)
    model(torch.ones(1, 2)).sum().backward()


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("shape", "worker 0 has 1.weight (float32[2, 2]) where worker 1 has 1.weight (float32[3, 2])"),
        ("layers", "worker 0 has nothing where worker 1 has 2.weight"),
        ("frozen", "worker 1 has 0.bias (float32[2], frozen)"),
        ("settings", "worker 0 has warmup_steps=0 where worker 1 has warmup_steps=1"),
        ("frozen later", "disagree on 0.weight"),
    ],
)
def test_workers_that_differ(what, message):
    assert all(message in each for each in messages(2, differing, what))


def without_set_up(settings):
    model = DistributedDataParallel(toy.network(), settings)
    with pytest.raises(ValueError, match="cannot take effect") as caught:
        toy.loss_of(model, data().tensors).backward()
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr_scaling", "linear"),
        ("warmup_steps", 2),
        ("max_grad_norm", 1),
        ("gradient_accumulation_steps", 2),
        ("gradient_compression", True),
        ("batch_size_per_worker", 2),
    ],
)
def test_an_option_with_nothing_to_act_on_is_refused(name, value):
    assert run_alone(without_set_up, {name: value}).startswith(name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_checksums_see_changes_that_cancel_in_a_sum(dtype):
    tensor = torch.linspace(1, 2, 300_000, dtype=dtype)
    nudged, swapped, negated = tensor.clone(), tensor.clone(), tensor.clone()
    nudged[[200_000, 200_009]] = torch.nextafter(tensor[[200_000, 200_009]], torch.tensor([0, 9], dtype=dtype))
    swapped[[5, 2**17 + 4]] = tensor[[2**17 + 4, 5]]
    negated[:2] *= -1
    sums = checksums(dict(enumerate([tensor, nudged, swapped, negated, tensor.clone()])))
    assert len(set(sums.values())) == 4
    assert sums[0] == sums[4]
