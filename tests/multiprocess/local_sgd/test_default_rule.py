"""What local steps do when only their period is set."""

from functools import partial

import pytest
import torch
import toy
from front_ends import each_front_end, loader
from harness import run_hosts, run_workers
from local_jobs import isotropic, local
from local_rule import flattened, shares, simulate
from torch import nn
from toy import assert_match, train

from lightning_distrain import DistributedDataParallel

adam = partial(torch.optim.Adam, lr=0.01)


@each_front_end
def test_it_is_the_isotropic_rule_at_the_users_rate(front_end):
    results = run_workers(3, train, front_end, {"sync_frequency": 2}, optimizer=adam)
    assert_match(results, simulate(shares(24, 3), isotropic(2), optimizer=adam))


def test_sgd_gets_less_momentum():
    expected = simulate(shares(24, 3), local(2, 1, 0.5, outer_optimizer="isotropic"))
    assert_match(run_workers(3, train, "plain", {"sync_frequency": 2}), expected)


def test_one_replica_equals_one_process():
    results = run_hosts([2], train, "plain", {"sync_frequency": 2, "sync_strategy": "hierarchical"})
    assert_match(results, toy.one_process(toy.combined(toy.data(), 4)))


def resumed(first, second):
    trainer = toy.trainer(first, max_steps=4)
    trainer.fit(toy.Module(optimizer=adam), loader())
    trainer.save_checkpoint("saved.ckpt")
    toy.trainer(second, max_steps=12).fit(module := toy.Module(optimizer=adam), loader(), ckpt_path="saved.ckpt")
    return toy.weights(module)


def test_a_checkpoint_goes_on_under_its_own_rule():
    rule = local(3, inner_lr_scale=2)
    results = run_workers(2, resumed, rule, {"sync_frequency": 3})
    assert_match(results, simulate(shares(24, 2), rule, optimizer=adam, scale=2))


def regression(settings):
    """Least squares with little noise, on which outer momentum alone would diverge. The best weights are zero."""
    torch.manual_seed(toy.rank())
    net, scales = nn.Linear(16, 1, bias=False), torch.logspace(-1, 0, 16)
    model = DistributedDataParallel(net, settings)
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    for _ in range(300):
        optimizer.zero_grad()
        (model(scales.diag()) - 0.01 * torch.randn(16, 1)).square().sum().div(2).backward()
        optimizer.step()
    return float(net.weight.detach().norm())


@pytest.mark.parametrize("period", [2, 10])
@pytest.mark.parametrize("compresses", [False, True])
def test_it_converges_where_the_workers_agree(period, compresses):
    settings = {"compressor": {"name": "quantize", "min_elements": 0, "fine_elements": 0}} if compresses else {}
    assert run_workers(2, regression, settings | {"sync_frequency": period})[0] < 0.2
    assert not run_workers(2, regression, settings | local(period, 1.3, 0.6))[0] < 100


def table_changes(is_sparse):
    """Returns the table's changes in two periods. Each worker looks up other rows, and the last rows only at first."""
    torch.manual_seed(0)
    net = nn.Embedding(64, 32, sparse=is_sparse).double()
    model = DistributedDataParallel(net, {"sync_frequency": 2})
    optimizer, changes = model.setup_optimizer(torch.optim.SGD(net.parameters(), 1)), []
    for rows in (torch.arange(32), torch.arange(16)):
        before = net.weight.detach().clone()
        for _ in range(2):
            optimizer.zero_grad()
            (model(own := rows[toy.rank() :: 2]) * -(own[:, None] + 1)).sum().backward()
            optimizer.step()
        changes.append(net.weight.detach() - before)
    return changes


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_embedding_is_not_flattened_and_its_untouched_rows_stay(is_sparse):
    mean, rows = torch.arange(1, 65).double()[:, None].expand(64, 32), torch.arange(64)[:, None]
    expected = [1.5 * mean * (rows < 32), (1 + 0.5 * 1.5) * mean * (rows < 16)]
    assert_match(run_workers(2, table_changes, is_sparse), expected)


def mean_in_mid_period(steps, resumes=False):
    torch.manual_seed(0)
    net = nn.Linear(256, 256, bias=False)
    model = DistributedDataParallel(net, {"sync_frequency": 4, "gradient_compression": True})
    optimizer, start = model.setup_optimizer(adam(net.parameters())), net.weight.detach().clone()
    torch.manual_seed(1 + toy.rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(64, 256)).square().mean().backward()
        optimizer.step()
    own, link = net.weight.detach().clone(), model._engine.replica.link
    before = link.bytes_sent
    state = model.training_state()
    rounded, sent = net.weight.detach() - start, (link.bytes_sent - before) / own.nbytes
    if resumes:
        if toy.rank() == 0:
            torch.save(state, "state.pt")
        model.executor.barrier()
        saved_weights = toy.weights(net)
        model.sync_parameters()
        net.load_state_dict(saved_weights)
        model.load_training_state(torch.load("state.pt"))
    model.sync_parameters()
    return own - start, rounded, sent, net.weight.detach() - start


@pytest.mark.parametrize("workers", [2, 3])
def test_with_compression_the_mean_weights_cost_a_compressed_exchange(workers):
    own, means, sent, exact = zip(*run_workers(workers, mean_in_mid_period, 3), strict=True)
    toy.assert_identical(means)
    assert (means[0] - sum(own) / workers).norm() < 0.25 * means[0].norm()
    assert 0 < max(sent) < 0.2
    assert_match(exact, sum(own) / workers, 1e-7)


def test_sync_parameters_gives_the_exact_mean_straight_after_a_resume():
    own, _, _, exact = zip(*run_workers(2, mean_in_mid_period, 3, resumes=True), strict=True)
    assert_match(exact, sum(own) / 2, 1e-7)


def test_just_after_an_exchange_they_cost_nothing():
    own, means, sent, exact = zip(*run_workers(2, mean_in_mid_period, 4), strict=True)
    toy.assert_identical(own + means + exact)
    assert sent == (0, 0)


def triangular(settings):
    torch.manual_seed(0)
    net = nn.Linear(64, 64, bias=False)
    start = net.weight.data.tril_().clone()
    net.weight.register_hook(torch.tril)
    model = DistributedDataParallel(net, settings | {"sync_frequency": 3})
    optimizer = model.setup_optimizer(adam(net.parameters()))
    torch.manual_seed(1 + toy.rank())
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    model.training_state()
    return net.weight.detach(), start


@pytest.mark.parametrize("compresses", [False, True])
@pytest.mark.parametrize("strategy", ["all_reduce", "asynchronous"])
def test_masked_weights_stay_zero(compresses, strategy):
    for weight, start in run_workers(2, triangular, {"gradient_compression": compresses, "sync_strategy": strategy}):
        assert not weight.triu(1).any()
        assert weight.norm() < 0.9 * start.norm()


def one_push_each(rows):
    """Adam's first step is the sign of the gradient, whatever the timing."""
    net = nn.Linear(512, rows, bias=False).double()
    nn.init.constant_(net.weight, 0.01)
    model = DistributedDataParallel(net, {"sync_strategy": "asynchronous"})
    optimizer = model.setup_optimizer(torch.optim.Adam(net.parameters(), 0.01, eps=1e-20))
    gradient = torch.randn(512, rows, generator=torch.Generator().manual_seed(toy.rank())).double()
    (model(torch.eye(512).double()) * gradient).sum().backward()
    optimizer.step()
    model.sync_parameters()
    return net.weight.detach() - 0.01, -0.01 * gradient.T.sign()


@pytest.mark.parametrize(("rows", "pieces"), [(64, 1), (512, 2)])
def test_asynchronous_servers_apply_it_to_each_piece_of_a_matrix(rows, pieces):
    moves, changes = zip(*run_workers(3, one_push_each, rows), strict=True)
    assert_match(moves, 1.3 * 1.6 * torch.cat(list(map(flattened, (sum(changes) / 3).chunk(pieces)))))


def moves_after_loading(strategy):
    torch.manual_seed(0)
    start = toy.weights(net := nn.Linear(32, 32))
    model = DistributedDataParallel(net, {"sync_frequency": 2, "sync_strategy": strategy})
    optimizer = model.setup_optimizer(adam(net.parameters()))
    torch.manual_seed(1 + toy.rank())
    for steps in (6 + 2 * toy.rank() * (strategy == "asynchronous"), 6):
        net.load_state_dict(start)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(2, 32)).square().mean().backward()
            optimizer.step()
        model.sync_parameters()
        optimizer.param_groups[0]["lr"] = 0.0
    return toy.weights(net), start


@pytest.mark.parametrize("strategy", ["all_reduce", "asynchronous"])
def test_earlier_momentum_does_not_move_loaded_weights(strategy):
    for weights in run_workers(2, moves_after_loading, strategy):
        toy.assert_identical(weights)
