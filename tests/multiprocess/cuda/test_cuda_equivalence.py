"""Workers on GPUs give the weights of one process on the CPU."""

import os
import sys
from functools import partial

import mortal
import pytest
import split
import torch
import toy
from front_ends import each_front_end, loader
from gpu_jobs import LOOPBACK, each_backend, fit, on_gpus, skip_without_gpus
from harness import on_hosts, run_workers
from torch import nn

from lightning_distrain import DistributedDataParallel, ParallelExecutor

pytestmark = pytest.mark.cuda


def train_and_tell_where(front_end, settings):
    # Without device_ids, gloo would put a plain loop on the CPU.
    settings, devices = settings | {"device_ids": list(range(int(os.environ["LOCAL_WORLD_SIZE"])))}, set()

    def loss(model, batch):
        devices.add((value := toy.loss_of(model, batch)).device)
        return value

    weights = toy.train(front_end, settings, partial(loader, 21, pin_memory=True), loss=loss)
    return weights, devices == {torch.device("cuda", torch.cuda.current_device())}


@each_front_end
@each_backend
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.slow_grid(2)
def test_each_front_end_equals_one_process(front_end, backend, workers):
    """Of two workers, one has no sample in the last batch."""
    settings = {"backend": backend, "max_grad_norm": 0.3, "gradient_accumulation_steps": 2}
    weights, were_on_gpus = zip(*on_gpus(train_and_tell_where, front_end, settings, workers=workers), strict=True)
    toy.assert_match(weights, toy.one_process(toy.combined(toy.data(21), 4 * workers), clip=0.3), 1e-9)
    assert all(were_on_gpus)


@each_backend
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-9), ("16-mixed", 0.02)])
def test_equals_one_process(backend, precision, tolerance):
    results = on_gpus(fit, backend, {"max_grad_norm": 0.3, "gradient_accumulation_steps": 2}, precision)
    dtype = results[0]["0.bias"].dtype
    expected = toy.one_process(toy.combined(toy.data(21, dtype), 8), toy.network(dtype), clip=0.3)
    toy.assert_match(results, expected, tolerance)


@each_backend
@pytest.mark.parametrize("strategy", ["hierarchical", "parameter_server"])
def test_the_other_strategies_equal_one_process(backend, strategy):
    results = on_gpus(fit, backend, {"sync_strategy": strategy})
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(21), 4)), 1e-9)


@each_backend
def test_hierarchical_on_two_hosts_of_two_equals_one_process(backend):
    skip_without_gpus(4)
    hosts = [each | {"CUDA_VISIBLE_DEVICES": ["0,1", "2,3"][each["GROUP_RANK"]]} | LOOPBACK for each in on_hosts(2, 2)]
    results = run_workers(4, fit, backend, {"sync_strategy": "hierarchical"}, variables=hosts)
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(21), 8)), 1e-9)


def device_without_a_script():
    sys.modules["__main__"].__file__ = "<stdin>"
    return str(toy.trainer().strategy.root_device)


def test_without_a_script_the_launcher_may_still_use_fewer_gpus_than_there_are():
    skip_without_gpus(3)
    assert run_workers(2, device_without_a_script) == ["cuda:0", "cuda:1"]


def normalised(layer):
    net = toy.network()
    return nn.Sequential(net[0], layer(48).double(), *net[1:])


@each_front_end
def test_sync_batch_norm_equals_batch_norm_in_one_process(front_end):
    results = on_gpus(toy.train, front_end, net=partial(normalised, nn.SyncBatchNorm), optimizer=mortal.sgd)
    expected = toy.one_process(toy.combined(toy.data(), 4), normalised(nn.BatchNorm1d), mortal.sgd)
    toy.assert_match(results, expected, 1e-9)


@each_front_end
def test_an_optimizers_state_follows_its_module_to_the_gpu(front_end):
    """Adagrad makes its state at once, and so on the CPU."""
    expected = toy.one_process(toy.combined(toy.data(), 4), optimizer=torch.optim.Adagrad)
    toy.assert_match(on_gpus(toy.train, front_end, optimizer=torch.optim.Adagrad), expected, 1e-9)


def step_with_a_parameter_on_the_cpu(backend):
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False), {"backend": backend})
    scale = nn.Parameter(torch.ones(()))
    nn.init.ones_(model.module.weight)
    optimizer = model.setup_optimizer(torch.optim.SGD([scale, *model.parameters()], lr=1))
    try:
        (scale * model(torch.full((1,), 1.0 + toy.rank(), device="cuda"))).sum().backward()
    except ValueError as error:
        return str(error)
    optimizer.step()
    return scale.item(), model.module.weight.item()


def test_a_parameter_on_the_cpu_needs_the_mixed_backend():
    for message in on_gpus(step_with_a_parameter_on_the_cpu, "nccl"):
        assert "optimizer0:0 is on the CPU" in message
    assert on_gpus(step_with_a_parameter_on_the_cpu, "mixed") == [(-0.5, -0.5)] * 2


def skip_a_pass_and_clip():
    model = DistributedDataParallel(net := nn.Linear(1, 1, bias=False))
    nn.init.zeros_(net.weight)
    optimizer = model.setup_optimizer(torch.optim.SGD(net.parameters(), lr=1))
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        if (step, toy.rank()) != (1, 1):
            model(torch.full((1,), 10.0, device="cuda")).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
    return net.weight.item()


def test_a_worker_that_skipped_backward_applies_the_gradient_that_foreach_kernels_clipped():
    assert on_gpus(skip_a_pass_and_clip) == [pytest.approx(-3)] * 2


def collectives(backend):
    executor = ParallelExecutor({"backend": backend, "device_ids": [0, 1][: torch.cuda.device_count()]})
    full = partial(torch.full, fill_value=executor.rank + 1.0, device=executor.device)
    handles = [executor.all_reduce(full((size,)), async_op=True) for size in (1, 9000)]
    gathered = executor.all_gather(full((9000 * (executor.rank + 1),)))
    return [float(handle.wait().mean()) for handle in handles] + [float(part.sum()) for part in gathered]


@each_backend
def test_the_executor(backend):
    assert on_gpus(collectives, backend) == [[3, 3, 9000, 36000]] * 2


def fit_split(backend, config):
    return split.train("trainer", config | {"backend": backend, "max_grad_norm": 0.5})


@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.slow_grid
def test_a_split_model_equals_one_process(kind, workers):
    results = on_gpus(fit_split, "nccl", split.settings(kind, hybrid=workers == 4), workers=workers)
    expected = split.one_process(toy.combined(toy.data(21), 2 * split.data_size(kind, workers)), clip=0.5)
    toy.assert_match(results, expected, 1e-9)
