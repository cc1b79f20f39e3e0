"""How often the host waits for the GPU in a step, and that the answers stay those of a CPU."""

from contextlib import ExitStack, nullcontext
from functools import partial

import lightning as L
import pytest
import simulated_gpu
import torch
import toy
from harness import run_workers
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import DistributedDataParallel

pytestmark = pytest.mark.simulated_gpu
run = partial(run_workers, strategy="all_reduce")
COMPRESSED = {"gradient_compression": True}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(48))

    def forward(self, inputs):
        return inputs * self.mask


def network(middle=nn.Identity, layers=1):
    torch.manual_seed(0)
    hidden = [part for _ in range(layers) for part in (nn.Linear(48, 48), middle(), nn.Tanh())]
    return nn.Sequential(nn.Linear(32, 48), *hidden, nn.Linear(48, 2))


class Counter(L.Callback):
    """Counts from the start of one batch to the start of the next."""

    def __init__(self):
        self.batches, self._open = [], ExitStack()

    def on_train_batch_start(self, *_):
        self._open.close()
        self.batches.append(self._open.enter_context(simulated_gpu.counting()))

    def on_train_epoch_end(self, *_):
        self._open.close()


def fit(settings, middle=nn.Identity, layers=1, optimizer=torch.optim.AdamW, **options):
    counter, module = Counter(), toy.Module(network(middle, layers), optimizer)
    trainer = toy.trainer(
        settings, accelerator="cuda", max_epochs=1, limit_train_batches=9, callbacks=counter, **options
    )
    rows = torch.utils.data.ConcatDataset([toy.data(dtype=torch.float32)] * 3)
    trainer.fit(module, DataLoader(rows, 2))
    return counter.batches


def waits(batches):
    return [each.place for batch in batches for each in batch.host_waits]


NORM = partial(nn.BatchNorm1d, 48)
ONE_WAIT = {
    "no options": ({}, {}),
    "compression": (COMPRESSED, {}),
    "a constant buffer": ({}, {"middle": Masked}),
    "BatchNorm": ({}, {"middle": NORM}),
    "a small BatchNorm": ({}, {"middle": NORM, "precision": "bf16-true"}),
    "max_grad_norm": ({"max_grad_norm": 0.01}, {}),
    "the Trainer's clipping": ({}, {"gradient_clip_val": 0.01}),
    "bf16-true": ({"max_grad_norm": 0.01}, {"precision": "bf16-true"}),
    "a fused optimizer": ({"max_grad_norm": 0.01}, {"optimizer": partial(torch.optim.AdamW, fused=True)}),
    "local steps": ({"sync_frequency": 20}, {"middle": NORM}),
}


@pytest.mark.parametrize("case", ONE_WAIT)
def test_a_step_waits_once(case):
    settings, options = ONE_WAIT[case]
    for batches in run(2, fit, settings, **options):
        assert [len(waits([batch])) for batch in batches[3:8]] == [1] * 5, waits(batches[3:8])


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {"accumulate_grad_batches": 3}), (COMPRESSED | {"gradient_accumulation_steps": 3}, {"middle": Masked})],
    ids=["the Trainer's", "ours"],
)
def test_an_accumulated_step_waits_once(settings, options):
    for batches in run(2, fit, settings, **options):
        assert len(waits(batches[3:6])) == 1, waits(batches[3:6])


def fabric_loop(settings, micro_batches, uses_no_sync):
    fabric, net = toy.fabric(settings, accelerator="cuda"), network(Masked)
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
    batch = fabric.to_device(toy.data(2, torch.float32)[:])
    for _ in range(3):
        with simulated_gpu.counting() as counts:
            for index in range(micro_batches):
                is_last = index == micro_batches - 1
                with fabric.no_backward_sync(model, uses_no_sync and not is_last):
                    fabric.backward(toy.loss_of(model, batch))
                if is_last or not uses_no_sync:
                    nn.utils.clip_grad_norm_(net.parameters(), 0.01)
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
    return waits([counts])


@pytest.mark.parametrize(("settings", "uses_no_sync"), [({}, True), ({"gradient_accumulation_steps": 3}, False)])
def test_a_hand_written_loop_that_accumulates_and_clips_waits_once(settings, uses_no_sync):
    assert list(map(len, run(2, fabric_loop, settings, 3, uses_no_sync))) == [1, 1]


@pytest.mark.parametrize("middle", [Masked, NORM], ids=["a constant buffer", "BatchNorm"])
def test_min_workers_adds_only_the_wait_before_the_commit(middle):
    for batches in run(2, fit, {"min_workers": 1}, middle):
        assert [len(waits([batch])) for batch in batches[3:8]] == [2] * 5, waits(batches[3:8])


def thin_and_sparse():
    """Two thin matrices, of which one is all zeros, as in LoRA."""
    layers = nn.Sequential(nn.Linear(48, 2), nn.Linear(2, 48))
    nn.init.zeros_(layers[1].weight)
    return layers


@pytest.mark.parametrize(("overlap", "expected"), [(0, [1, 1, 3, 1]), (1, [2, 1, 2, 2])])
def test_sending_and_merging_weight_changes_each_add_one_wait(overlap, expected):
    settings = COMPRESSED | {"sync_frequency": 3, "local_steps": {"overlap": overlap}}
    for batches in run(2, fit, settings, thin_and_sparse, 3):
        assert [len(waits([batch])) for batch in batches[3:7]] == expected, waits(batches[3:7])


def our_launches(batches):
    ours = ("gradients/", "averaging/norms", "averaging/consistency", "lightning_distrain/")
    return [sum(each.place.startswith(ours) for each in batch.launches) for batch in batches]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_our_launches_do_not_grow_with_the_number_of_tensors(precision):
    options = {"accumulate_grad_batches": 3, "precision": precision}
    few, many = (run(2, fit, {"max_grad_norm": 0.01}, NORM, layers, **options)[1][3:6] for layers in (1, 6))
    assert our_launches(few) == our_launches(many)
    assert 0 < max(our_launches(many)) < 30


def discard_a_pass(clear):
    net = toy.network()
    model = DistributedDataParallel(net, {})
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    batch = [part.cuda() for part in toy.data()[:]]
    for context in (model.no_sync, nullcontext):
        with context():
            (toy.loss_of(model, batch) * (torch.nan if context is not nullcontext else 1)).backward()
        for parameter in net.parameters() if context is not nullcontext else ():
            (parameter.grad.data if clear == "data" else parameter.grad).zero_()
    optimizer.step()
    return toy.weights(net.cpu())


@pytest.mark.parametrize("clear", ["data", "grad"])
def test_an_unsent_gradient_that_is_zeroed_in_place_is_discarded(clear):
    toy.assert_match(run(2, discard_a_pass, clear), toy.one_process([toy.data()[:]]))


class Editing(toy.Module):
    def on_after_backward(self):
        if self.trainer.fit_loop.batch_idx % 4 == 1:
            self.zero_grad(set_to_none=False)
        elif self.trainer.fit_loop.batch_idx % 4 != 3:
            nn.utils.clip_grad_norm_(self.parameters(), 0.5)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch) * (torch.nan if batch_idx % 4 == 1 else 1)


def edit_micro_batches(accelerator):
    module, counter = Editing(), Counter()
    trainer = toy.trainer({}, accelerator=accelerator, max_epochs=1, accumulate_grad_batches=4, callbacks=counter)
    trainer.fit(module, DataLoader(toy.data(24), 1))
    return toy.weights(module), waits(counter.batches[4:8])


def test_micro_batches_that_are_clipped_or_zeroed_give_the_cpus_answer_with_one_wait():
    (on_gpu, places), _ = run(2, edit_micro_batches, "cuda")
    toy.assert_match([on_gpu], run(2, edit_micro_batches, "cpu")[0][0])
    assert len(places) == 1, places


def zero_a_micro_batch():
    net = toy.network()
    model = DistributedDataParallel(net, {"gradient_accumulation_steps": 2})
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    batch = [part.cuda() for part in toy.data()[:]]
    for factor in (torch.nan, 2):
        (toy.loss_of(model, batch) * factor).backward()
        if factor != 2:
            optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    return toy.weights(net.cpu())


def test_a_zeroed_micro_batch_of_our_window_counts_as_zero_even_if_it_was_not_finite():
    toy.assert_match(run(2, zero_a_micro_batch), toy.one_process([toy.data()[:]]))


def change_a_buffer(how, at):
    net = network(Masked)
    model = DistributedDataParallel(net, {})
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    batch, values = [part.cuda() for part in toy.data(2, torch.float32)[:]], []
    for step in range(5):
        if step == at and how == "replace":
            net[2].mask = net[2].mask + 1 + toy.rank()
        elif step == at and "foreach" in how:
            torch._foreach_add_([net[2].mask.data if "data" in how else net[2].mask], 1 + toy.rank())
        elif step == at:
            (net[2].mask.data if how == "data" else net[2].mask).add_(1 + toy.rank())
        toy.loss_of(model, batch).backward()
        optimizer.step()
        values.append(float(net[2].mask[0]))
    return values


@pytest.mark.parametrize(
    ("how", "at", "expected"),
    [
        ("in place", 2, [1, 1, 2, 2, 2]),
        ("replace", 2, [1, 1, 2, 2, 2]),
        ("data", 0, [2, 2, 2, 2, 2]),
        ("data", 2, [1, 1, 2, 2, 2]),
        ("foreach", 2, [1, 1, 2, 2, 2]),
        ("foreach on data", 2, [1, 1, 3, 2, 2]),  # Only the GPU can tell, and its answer is read in the next exchange.
    ],
)
def test_a_constant_buffer_that_changes_gets_the_first_workers_value(how, at, expected):
    assert run(2, change_a_buffer, how, at)[1] == expected


def weights_after(accelerator, settings, precision):
    module = toy.Module(network(thin_and_sparse, 2).double(), partial(torch.optim.Adam, lr=0.02))
    trainer = toy.trainer(settings, accelerator=accelerator, max_epochs=2, precision=precision)
    trainer.fit(module, DataLoader(toy.data(), 2))
    return toy.weights(module)


@pytest.mark.parametrize(
    ("settings", "precision", "tolerance"),
    [({"sync_frequency": 3}, "64-true", 1e-9), ({"gradient_accumulation_steps": 3}, "bf16-true", 0)],
    ids=["merging thin matrices", "accumulating in bfloat16"],
)
def test_the_answer_is_the_cpus(settings, precision, tolerance):
    on_gpu, on_cpu = (run(2, weights_after, each, settings, precision) for each in ("cuda", "cpu"))
    toy.assert_match(on_gpu, on_cpu[0], tolerance)
