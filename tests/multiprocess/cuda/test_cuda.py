"""The same answers on GPUs. With one GPU, the workers share it as if each were a host."""

from functools import partial

import local_rule
import mortal
import pytest
import split
import torch
import toy
from compressor_cases import each_compressor, round_trip
from feedback_rule import each_encodes, power_iteration, simulate
from gpu_jobs import LOOPBACK, each_backend, gpu_count, on_gpus
from harness import on_hosts, run_alone, run_workers
from lightning.pytorch.plugins import MixedPrecision
from local_jobs import each_rule
from scripted_link import FAST, SLOWER, Heard, script_link
from torch.utils.data import DataLoader

from lightning_distrain import DistributedTrainer, ParallelExecutor
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor

pytestmark = pytest.mark.cuda


def fit(backend, settings, precision=None, optimizer=toy.sgd):
    dtype = torch.float32 if precision else torch.float64
    module = toy.Module(toy.network(dtype), optimizer)
    # A scale at which no step overflows.
    plugins = precision and MixedPrecision(precision, "cuda", torch.amp.GradScaler(init_scale=1024))
    trainer = toy.trainer(settings | {"backend": backend}, accelerator="cuda", max_epochs=2, plugins=plugins)
    trainer.fit(module, DataLoader(toy.data(21, dtype), 2))
    trainer.save_checkpoint("gpu.ckpt")
    return toy.weights(module)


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
    if gpu_count() < 4:
        pytest.skip("needs four GPUs")
    hosts = [each | {"CUDA_VISIBLE_DEVICES": ["0,1", "2,3"][each["GROUP_RANK"]]} | LOOPBACK for each in on_hosts(2, 2)]
    results = run_workers(4, fit, backend, {"sync_strategy": "hierarchical"}, variables=hosts)
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(21), 8)), 1e-9)


def with_state_from_the_cpu(backend):
    net = toy.network()
    trainer = DistributedTrainer(net, torch.optim.Adagrad(net.parameters()), {"backend": backend})
    trainer.training_step(toy.loss_of(net, [part.to(trainer.executor.device) for part in toy.data()[:]]))
    return toy.weights(net.cpu())


def test_an_optimizers_state_follows_its_module_to_the_gpu():
    expected = toy.one_process([toy.data()[:]], optimizer=torch.optim.Adagrad)
    toy.assert_match(on_gpus(with_state_from_the_cpu, "nccl"), expected, 1e-9)


class Contrary(toy.Module):
    def on_before_backward(self, loss):
        if toy.rank() and self.global_step == 2:
            self.trainer.strategy.barrier()


def fit_with_a_disagreement(backend):
    trainer = toy.trainer({"backend": backend}, accelerator="cuda", max_epochs=1)
    with pytest.raises(RuntimeError, match="barrier") as caught:
        trainer.fit(Contrary(), DataLoader(toy.data(), 2))
    return caught.type.__name__


@each_backend
def test_a_bucket_without_a_partner_does_not_hold_up_the_error(backend):
    assert on_gpus(fit_with_a_disagreement, backend) == ["CommunicationError"] * 2


@each_backend
@each_rule
def test_local_steps_equal_their_simulation(backend, settings):
    toy.assert_match(on_gpus(fit, backend, settings), local_rule.simulate(local_rule.shares(21, 2), settings), 1e-9)


def loss_at(weights):
    net = toy.network()
    net.load_state_dict(weights)
    return toy.loss_of(net, toy.data(21).tensors).item()


@each_backend
def test_asynchronous_workers_learn_and_end_alike(backend):
    """With ``toy.sgd`` even one process diverges, which does for comparing weights but not for comparing losses."""
    settings = {"sync_strategy": "asynchronous", "gradient_compression": True}
    results = on_gpus(fit, backend, settings, optimizer=mortal.sgd)
    toy.assert_identical(results)
    synchronous = loss_at(toy.one_process(toy.combined(toy.data(21), 4), optimizer=mortal.sgd))
    assert loss_at(results[0]) < 1.15 * synchronous < 0.7 * loss_at(toy.weights(toy.network()))


@each_backend
@pytest.mark.parametrize(
    "compressor", [QuantizeCompressor(), ThresholdCompressor(0.05), PowerSGDCompressor()], ids=repr
)
def test_compression_equals_its_simulation(backend, compressor):
    rule = power_iteration if compressor.name == "powersgd" else each_encodes
    toy.assert_match(on_gpus(fit, backend, {"compressor": compressor}), simulate(rule(compressor), 21, 2), 1e-6)


def round_trip_on_gpu(compressor, tensor):
    tensor = tensor.cuda()
    round_trip(compressor, tensor)
    torch.cuda.set_sync_debug_mode("default" if compressor.name == "threshold" else "error")
    decoded = round_trip(compressor, tensor)
    torch.cuda.set_sync_debug_mode("default")
    return decoded.cpu()


@each_compressor
def test_a_codec_gives_the_cpus_answer_without_waiting_for_the_gpu(compressor):
    tensor = torch.randn(65, 48, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(run_alone(round_trip_on_gpu, compressor, tensor), round_trip(compressor, tensor))


def collectives(backend):
    executor = ParallelExecutor({"backend": backend, "device_ids": [0, 1][: torch.cuda.device_count()]})
    full = partial(torch.full, fill_value=executor.rank + 1.0, device=executor.device)
    handles = [executor.all_reduce(full((size,)), async_op=True) for size in (1, 9000)]
    gathered = executor.all_gather(full((9000 * (executor.rank + 1),)))
    return [float(handle.wait().mean()) for handle in handles] + [float(part.sum()) for part in gathered]


@each_backend
def test_the_executor(backend):
    assert on_gpus(collectives, backend) == [[3, 3, 9000, 36000]] * 2


class Mortal(toy.Module):
    def on_train_batch_start(self, batch, batch_idx):
        if toy.rank() == 0 and batch_idx == 2:
            mortal.die()


def fit_with_a_death(backend):
    trainer = toy.trainer({"backend": backend, "min_workers": 1}, accelerator="cuda", max_epochs=1)
    trainer.fit(module := Mortal(), DataLoader(toy.data(16), 2))
    return toy.weights(module)


@each_backend
def test_the_survivor_equals_one_process(backend):
    expected = toy.one_process(toy.combined(toy.data(16), 4, epochs=1))
    toy.assert_match(on_gpus(fit_with_a_death, backend)[1:], expected, 1e-9)


def tuned(backend, rates):
    script_link(*rates) if rates else None
    heard, module = Heard(), toy.Module(optimizer=torch.optim.Adam)
    trainer = toy.trainer({"backend": backend, "auto_tune": True}, accelerator="cuda", max_epochs=4)
    trainer.strategy.enable_profiling()
    trainer.fit(module, DataLoader(toy.data(), 2))
    return toy.weights(module), heard.names, trainer.strategy.get_profiling_report(), trainer.strategy.get_gpu_count()


@each_backend
@pytest.mark.parametrize("rates", [(), (SLOWER, FAST)], ids=["measured", "there and back"])
def test_auto_tune_and_the_profile(backend, rates):
    weights, names, reports, counts = zip(*on_gpus(tuned, backend, rates), strict=True)
    toy.assert_identical(weights)
    assert (len(names[0]), counts) == (max(1, len(rates)), (2, 2))
    assert all(len(report.workers) == 2 and 0 < report.efficiency < 1 for report in reports)
    assert all(0 <= report.hidden_share <= 1 and report.workers[1].memory_bytes > 0 for report in reports)


def fit_split(backend, config):
    return split.train("trainer", config | {"backend": backend, "max_grad_norm": 0.5}, accelerator="cuda")


@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.parametrize("workers", [2, 4])
def test_a_split_model_equals_one_process(kind, workers):
    results = on_gpus(fit_split, "nccl", split.settings(kind, hybrid=workers == 4), workers=workers)
    expected = split.one_process(toy.combined(toy.data(21), 2 * split.data_size(kind, workers)), clip=0.5)
    toy.assert_match([{name: each.cpu() for name, each in weights.items()} for weights in results], expected, 1e-9)


def with_a_long_kernel():
    net = toy.network()
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()))
    batch = [part.cuda() for part in toy.data()[:]]
    figures = []
    for _ in range(4):
        loss = toy.loss_of(net, batch)
        trainer.training_step(loss)
        figures.append(trainer.get_metrics())
        torch.cuda._sleep(10**9)  # The host goes on, and waits for it only in the next step.
    return [getattr(figures[-1], part) - getattr(figures[0], part) for part in ("data_seconds", "total_step_seconds")]


def test_time_counts_where_the_gpu_spends_it_and_not_where_the_host_waits():
    data, total = run_alone(with_a_long_kernel)
    assert data > total / 2
