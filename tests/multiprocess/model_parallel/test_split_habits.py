"""What people do to a model in mid-run has the effect that it has on a whole one."""

from functools import partial

import pytest
import split
import torch
import toy
from harness import run_workers
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import export_checkpoint

each_kind = pytest.mark.parametrize("kind", split.KINDS)


def beside_whole(run, kind, *args):
    """On the same global batch."""
    whole = run_workers(1, run, {}, 4, *args)[0]
    for result in run_workers(2, run, split.settings(kind), 4 // split.data_size(kind, 2), *args):
        torch.testing.assert_close(result, whole, rtol=1e-9, atol=1e-9)


class Gated(split.Net):
    gain = 1.0

    def forward(self, inputs):
        return super().forward(inputs) * self.gain


def by_hand(config, batch_size):
    fabric, model = toy.fabric(config), split.Model(Gated)
    model.register_forward_hook(lambda *args: args[-1] * 2)
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    outputs = []
    for step, batch in enumerate(fabric.setup_dataloaders(DataLoader(toy.data(16), batch_size))):
        model.net.gain = 1.0 + step // 2
        with torch.inference_mode():
            outputs.append(wrapped(toy.data(3)[:][0]).clone())
        loss = split.loss_of(wrapped, batch, fabric.strategy)
        wrapped.zero_grad()
        fabric.backward(loss)
        with torch.no_grad():
            outputs.append(wrapped(toy.data(2)[:][0]))
        optimizer.step()
    return outputs


@each_kind
def test_inference_mode_a_hook_a_changing_attribute_and_zero_grad_after_forward(kind):
    beside_whole(by_hand, kind)


class Editing(split.Model):
    def training_step(self, batch):
        self.net.last.weight.data.mul_(0.9)
        if self.global_step == 1:
            self.net.first.requires_grad_(False)
        return super().training_step(batch)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.net.first, module.net.blocks[0], module.net.blocks[2]])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.net.blocks[0], module.net.blocks[2]], optimizer)


def trainable_only(parameters):
    return split.adam([each for each in parameters if each.requires_grad])


def edited(config, batch_size):
    return split.train("trainer", config, 16, batch_size, model=Editing)


def thawed(config, batch_size):
    model = partial(split.Model, optimizer=trainable_only)
    return split.train("trainer", config, 16, batch_size, model=model, callbacks=[Thawing()])


@each_kind
@pytest.mark.parametrize("run", [edited, thawed])
@pytest.mark.slow_grid
def test_editing_freezing_and_unfreezing(kind, run):
    beside_whole(run, kind)


class TiedAcross(split.Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].norm.weight = self.blocks[0].norm.weight
        self.last = nn.Sequential(nn.BatchNorm1d(33), self.last)


def saved_by_hand(config):
    fabric, model = toy.fabric(config), split.Model(TiedAcross)
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    fabric.backward(split.loss_of(wrapped, toy.data(4)[:], fabric.strategy))
    optimizer.step()
    weights = {name: each.float() for name, each in wrapped.state_dict().items()}
    fabric.save("own.ckpt", {"weights": weights, "optimizer": optimizer.state_dict()})
    if not fabric.strategy.config.model_parallel.distributed_checkpoint:
        return torch.load("own.ckpt")
    export_checkpoint("own.ckpt", f"{toy.rank()}.ckpt")
    return torch.load(f"{toy.rank()}.ckpt")


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_pipelines_checkpoint_is_whole_if_the_user_builds_it(is_folder):
    config = split.settings("pipeline", model_parallel={"micro_batches": 1, "distributed_checkpoint": is_folder})
    whole, joined = run_workers(1, saved_by_hand, {})[0], run_workers(2, saved_by_hand, config)[0]
    torch.testing.assert_close(joined["weights"], whole["weights"])
    torch.testing.assert_close(joined["optimizer"]["state"], whole["optimizer"]["state"])
