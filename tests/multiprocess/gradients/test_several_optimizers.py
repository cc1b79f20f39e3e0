"""A GAN, manual optimization, and parameters or optimizers that come and go."""

import gc
import weakref
from functools import partial

import lightning as L
import pytest
import torch
import toy
from gan import CLIP, WARMUP, gan_in_one_process, train_gan
from harness import messages, run_workers
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader
from toy import FRONT_ENDS, assert_identical, assert_match, combined, data, one_process, rank

from lightning_distrain import DistributedDataParallel


@pytest.mark.parametrize("front_end", [*FRONT_ENDS, "toggled"])
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("compression", [{}, {"compression_threshold": 1e-300}], ids=["dense", "encoded"])
def test_a_gan_with_clipping_accumulation_and_warm_up_for_each_optimizer(front_end, accumulation, compression):
    settings = compression | {
        "max_grad_norm": CLIP,
        "warmup_steps": WARMUP,
        "gradient_accumulation_steps": accumulation,
    }
    assert_match(run_workers(2, train_gan, front_end, settings), gan_in_one_process(accumulation))


def test_the_generators_pass_leaves_no_residual_in_the_critic():
    settings = {"gradient_compression": True, "gradient_accumulation_steps": 2}
    results = run_workers(2, train_gan, "trainer", settings) + run_workers(2, train_gan, "fabric", settings)
    assert_identical(results)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, initial_denom_lr=1)


def trainable_sgd(parameters):
    return toy.sgd([each for each in parameters if each.requires_grad])


def unfreeze(front_end, settings):
    net, loader = toy.network(), DataLoader(data(), 2)
    if front_end == "trainer":
        toy.trainer(settings, max_epochs=2, callbacks=[Unfreeze()]).fit(toy.Module(net, trainable_sgd), loader)
        return toy.weights(net)
    net[0].requires_grad_(False)
    model, optimizer, loader, backward, _ = toy.set_up(front_end, settings, net, toy.sgd(net.parameters()), loader)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            backward(toy.loss_of(model, batch))
            optimizer.step()
        net[0].requires_grad_(True)
    return toy.weights(net)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("settings", [{}, {"compression_threshold": 1e-300}], ids=["dense", "encoded"])
def test_a_layer_unfrozen_in_the_second_epoch(front_end, settings):
    net = toy.network()

    def batches():
        for epoch in range(2):
            net[0].requires_grad_(epoch == 1)
            yield from combined(data(), 4, 1)

    assert_match(run_workers(2, unfreeze, front_end, settings), one_process(batches(), net))


def parameter_outside_the_module():
    model, offset = DistributedDataParallel(nn.Identity()), nn.Parameter(torch.zeros(()))
    optimizer = model.setup_optimizer(torch.optim.SGD([offset], lr=1))
    model.backward(offset * (1 + rank()))
    optimizer.step()
    return offset.item()


def test_a_parameter_that_only_the_optimizer_has_is_averaged_too():
    assert run_workers(2, parameter_outside_the_module) == [-1.5, -1.5]


def temperature_on_the_output():
    model, temperature = DistributedDataParallel(nn.Linear(1, 1, bias=False)), nn.Parameter(torch.ones(()))
    nn.init.ones_(model.module.weight)
    optimizer = model.setup_optimizer(torch.optim.SGD([temperature, *model.parameters()], lr=1))
    (temperature * model(torch.tensor([1.0 + rank()]))).backward()
    optimizer.step()
    return temperature.item()


def test_so_is_one_whose_gradient_comes_before_the_modules():
    assert run_workers(2, temperature_on_the_output) == [-0.5, -0.5]


def temperature_added_later(front_end, steps_before, is_after_forward):
    net, temperature = nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(()))
    nn.init.ones_(net.weight)
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    if front_end == "fabric":
        fabric = L.Fabric(accelerator="cpu", strategy=toy.DistrainFabricStrategy())
        fabric.launch()
        model, optimizer = fabric.setup(net, optimizer)
    else:
        model = DistributedDataParallel(net)
        optimizer = model.setup_optimizer(optimizer)
    for step in range(steps_before + 1):
        is_new = step == steps_before
        if is_new and not is_after_forward:
            optimizer.add_param_group({"params": [temperature], "lr": 1})
        output = model(torch.tensor([1.0 + rank()]))
        if is_new and is_after_forward:
            optimizer.add_param_group({"params": [temperature], "lr": 1})
        (temperature * output if is_new else output).backward()
        optimizer.step()
        optimizer.zero_grad()
    return temperature.item()


def temperatures_added_later(front_end):
    return [temperature_added_later(front_end, steps, is_after) for steps in (0, 1) for is_after in (False, True)]


@pytest.mark.parametrize("front_end", ["plain", "fabric"])
def test_so_is_one_that_is_added_later_in_its_first_step(front_end):
    assert run_workers(2, temperatures_added_later, front_end) == [[-0.5] * 4] * 2


class Replacing(toy.Module):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


def replace_the_optimizer():
    module = Replacing()
    toy.trainer({"max_grad_norm": 0.3}, max_epochs=2).fit(module, DataLoader(data(), 2))
    return toy.weights(module)


def test_an_optimizer_replaced_in_mid_run():
    net = toy.network()
    expected = [one_process(combined(data(), 4, 1), net, clip=0.3) for _ in range(2)][-1]
    assert_match(run_workers(2, replace_the_optimizer), expected)


def many_models():
    fabric, references = toy.fabric({"max_grad_norm": 0.3}), []
    for _ in range(4):
        net = toy.network()
        references.append(weakref.ref(net[0].weight))
        model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
        for batch in fabric.setup_dataloaders(DataLoader(data(), 2)):
            optimizer.zero_grad()
            fabric.backward(toy.loss_of(model, batch))
            optimizer.step()
    gc.collect()
    assert [reference() is None for reference in references[:2]] == [True, True]
    return toy.weights(net)


def test_fabric_lets_go_of_models_that_the_user_has_dropped():
    assert_match(run_workers(2, many_models), one_process(combined(data(), 4, 1), clip=0.3))


def drift(amount):
    def loss(model, batch):
        model.module[3].weight.data[0, 0] += amount * rank()
        return toy.loss_of(model, batch)

    return toy.train("plain", loader=partial(DataLoader, data(20), 1), loss=loss, epochs=10)


def test_drift_names_the_first_parameter():
    assert all("3.weight on worker 1 differs" in each for each in messages(2, drift, 0.5))


def test_drift_of_the_size_of_rounding_is_mended():
    assert_identical(run_workers(2, drift, 1e-9))
