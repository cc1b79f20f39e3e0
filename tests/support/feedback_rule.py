"""A plain simulation of compression with error feedback."""

import torch
import toy
from compressor_cases import round_trip
from toy import data

from lightning_distrain.compression.powersgd import guess


def fed_back(compressor):
    return 0.5 if "quantize" in repr(compressor) else 1


def each_encodes(compressor):
    """Each worker sends C(g + e) and keeps the rest; the update is the weighted mean of what was sent."""

    def rule(name, gradients, residuals, shares, update):
        active = compressor(update) if callable(compressor) else compressor
        mean = 0
        for gradient, residual, share in zip(gradients, residuals, shares, strict=False):
            sent = gradient + residual
            if active is not None and sent.numel() >= active.min_elements:
                sent = round_trip(active, gradient + fed_back(active) * residual)
            residual += gradient - sent
            mean = mean + sent * share
        return mean

    return rule


def power_iteration(compressor):
    """Algorithms 1 and 2 of the PowerSGD paper."""
    previous = {}

    def rule(name, gradients, residuals, shares, update):
        if name != "0.weight":
            return each_encodes(None)(name, gradients, residuals, shares, update)
        matrices = [gradient + residual for gradient, residual in zip(gradients, residuals, strict=False)]
        mean = sum(matrix * share for matrix, share in zip(matrices, shares, strict=True))
        basis = torch.linalg.qr(mean @ guess(mean, compressor.rank, previous.get(name)).T).Q
        previous[name] = basis.T @ mean
        for matrix, residual in zip(matrices, residuals, strict=False):
            residual.copy_(matrix - basis @ basis.T @ matrix)
        return basis @ previous[name]

    return rule


def simulate(rule, size, workers, accumulation=1):
    net = toy.network()
    optimizer, parameters = toy.sgd(net.parameters()), dict(net.named_parameters())
    residuals = {name: [torch.zeros_like(each) for _ in range(workers)] for name, each in parameters.items()}
    for update, (inputs, targets) in enumerate(toy.combined(data(size), 2 * workers * accumulation)):
        batches = [(inputs[worker::workers], targets[worker::workers]) for worker in range(min(workers, len(inputs)))]
        shares = [len(batch[0]) / len(inputs) for batch in batches]
        by_worker = [torch.autograd.grad(toy.loss_of(net, batch), list(parameters.values())) for batch in batches]
        for (name, parameter), *gradients in zip(parameters.items(), *by_worker, strict=True):
            parameter.grad = rule(name, gradients, residuals[name], shares, update)
        optimizer.step()
    return toy.weights(net)
