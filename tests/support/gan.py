"""A small GAN, on workers and in one process."""

import lightning as L
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader
from toy import combined, data

from lightning_distrain import DistributedDataParallel

CLIP, WARMUP = 0.4, 3


def gan():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 600), nn.Tanh(), nn.Linear(600, 1)).double()
    return nn.ModuleDict({"generator": toy.network(), "critic": critic})


def critic_losses(generator, critic, batch):
    return nn.functional.softplus(-critic(batch[1])).mean(), nn.functional.softplus(
        critic(generator(batch[0]).detach())
    ).mean()


def generator_loss(generator, critic, batch):
    return nn.functional.softplus(-critic(generator(batch[0]))).mean()


def gan_step(generator, critic, optimizers, backward, batch):
    """The generator's pass leaves gradients in the critic, which the next step throws away."""
    optimizers["critic"].zero_grad()
    for loss in critic_losses(generator, critic, batch):
        backward(loss)
    optimizers["critic"].step()
    optimizers["generator"].zero_grad()
    backward(generator_loss(generator, critic, batch))
    optimizers["generator"].step()


def gan_in_one_process(accumulation):
    nets = gan()
    optimizers = {name: toy.sgd(net.parameters()) for name, net in nets.items()}
    sums = {name: [0] * len(list(net.parameters())) for name, net in nets.items()}
    for index, batch in enumerate(combined(data(), 4)):
        for name, loss in (("critic", lambda *args: sum(critic_losses(*args))), ("generator", generator_loss)):
            parameters = list(nets[name].parameters())
            gradients = torch.autograd.grad(loss(*nets.values(), batch), parameters)
            sums[name] = [total + each / accumulation for total, each in zip(sums[name], gradients, strict=True)]
            if (index + 1) % accumulation == 0:
                for parameter, total in zip(parameters, sums[name], strict=True):
                    parameter.grad = total
                nn.utils.clip_grad_norm_(parameters, CLIP)
                optimizers[name].param_groups[0]["lr"] = 0.1 * toy.warm_up(WARMUP)(index // accumulation)
                optimizers[name].step()
                sums[name] = [0] * len(parameters)
    return toy.weights(nets)


class GAN(L.LightningModule):
    def __init__(self, toggle):
        super().__init__()
        self.net, self.toggle = gan(), toggle
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizers = dict(zip(self.net, self.optimizers(), strict=True))
        if not self.toggle:
            return gan_step(*self.net.values(), optimizers, self.manual_backward, batch)
        for name, loss in (("critic", lambda *args: sum(critic_losses(*args))), ("generator", generator_loss)):
            with optimizers[name].toggle_model():
                self.manual_backward(loss(*self.net.values(), batch))
                optimizers[name].step()
                optimizers[name].zero_grad()

    def configure_optimizers(self):
        return [toy.sgd(net.parameters()) for net in self.net.values()]


def train_gan(front_end, settings):
    loader, nets = DataLoader(data(), 2), gan()
    if front_end in ("trainer", "toggled"):
        module = GAN(front_end == "toggled")
        toy.trainer(settings, max_epochs=2).fit(module, loader)
        return toy.weights(module)
    if front_end == "fabric":
        fabric = toy.fabric(settings)
        models, optimizers = zip(*(fabric.setup(net, toy.sgd(net.parameters())) for net in nets.values()), strict=True)
        loader, backward = fabric.setup_dataloaders(loader), fabric.backward
    else:
        model, models = DistributedDataParallel(nets, settings), nets.values()
        optimizers = [model.setup_optimizer(toy.sgd(net.parameters())) for net in models]
        loader, backward = model.setup_dataloader(loader), torch.Tensor.backward
    for _ in range(2):
        for batch in loader:
            gan_step(*models, dict(zip(nets, optimizers, strict=True)), backward, batch)
    return toy.weights(nets)
