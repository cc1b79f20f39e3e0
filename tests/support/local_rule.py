"""Local steps in one process, in plain torch: the independent answer."""

import torch
import toy
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Subset

# The toy network's tensors in two fragments: its one large matrix, and the rest.
TWO_FRAGMENTS = [["0.weight"], ["0.bias", "3.weight", "3.bias"]]


def shares(size, workers, batch_size=2, epochs=2):
    """For each step, each worker's batch, or None."""
    loaders = [list(DataLoader(Subset(toy.data(size), range(r, size, workers)), batch_size)) for r in range(workers)]
    return [[own[step] if step < len(own) else None for own in loaders] for step in range(len(loaders[0]))] * epochs


def flattened(matrix):
    """By the singular value decomposition, which the package does not use."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    x = values / values.norm(4)
    flat = x * (34.2 + 275.6 * x**2) / (1 + 308.8 * x**2)
    return left * (flat * (flat @ values) / (flat @ flat)) @ right


def sketch(tensor):
    blocks = tensor.flatten().split(64)
    signs = 2 * torch.randint(2, (len(blocks),), generator=torch.Generator().manual_seed(0)) - 1
    return sum(sign * pad(block, (0, 64 - len(block))) for sign, block in zip(signs, blocks, strict=True))


def agreement(changes, counts, subgroups):
    """The weighted mean product of two replicas' changes, if they were all as long as the mean one."""
    weights = [sum(counts[rank] for rank in subgroup) / sum(counts) for subgroup in subgroups]
    own = [sketch(changes[subgroup[0]]) for subgroup in subgroups]
    of_mean = sum(weight * change for weight, change in zip(weights, own, strict=True)).square().sum()
    of_each = sum(weight * change.square().sum() for weight, change in zip(weights, own, strict=True))
    by_chance = sum(weight**2 for weight in weights)
    return float((of_mean / of_each - by_chance) / (1 - by_chance)) if by_chance < 1 else 1


def simulate(
    steps, settings, subgroups=None, optimizer=toy.sgd, multiplier=lambda step: 1.0, clip=None, scale=1, net=toy.network
):
    """The mean of the workers' weights at the end."""
    period, local = settings["sync_frequency"], settings["local_steps"]
    workers = range(len(steps[0]))
    subgroups = subgroups or [[rank] for rank in workers]
    nets = [net() for _ in workers]
    optimizers = [optimizer(net.parameters()) for net in nets]
    base = optimizers[0].param_groups[0]["lr"]
    own = [net.state_dict() for net in nets]
    fragments = TWO_FRAGMENTS if local.get("fragments") == 2 else [list(own[0])]
    start, overlap = local.get("start", 0), local.get("overlap", 0)
    velocity = dict.fromkeys(own[0], 0)
    samples = [[0] * len(workers) for _ in fragments]
    arrivals = {}

    def merge(step):
        for name, changes, counts in arrivals.pop(step, ()):
            mean = sum(change * count for change, count in zip(changes, counts, strict=True)) / sum(counts)
            direction, plain = mean, 0
            if local.get("outer_optimizer") == "isotropic":
                raw = 0.6 * min(1, max(0, 1.5 - 100 * float(mean.norm() / agreed[name].norm())))
                raw = max(raw, 0.5 * isinstance(optimizers[0], torch.optim.SGD))
                direction = flattened(mean).lerp(mean, raw) if mean.dim() == 2 else mean
                plain = min(1, max(0, (agreement(changes, counts, subgroups) - 0.6) / 0.25))
                if mean.dim() == 2 and max(mean.shape) >= 16 * min(mean.shape):
                    plain = min(1, max(plain, float(mean.norm() / agreed[name].norm()) / 0.3 - 0.5))
            velocity[name] = local["outer_momentum"] * velocity[name] + direction
            move = local["outer_lr"] * (direction + local["outer_momentum"] * velocity[name])
            move, velocity[name] = move.lerp(mean, plain), (1 - plain) * velocity[name]
            agreed[name] += move
            for weights, change in zip(own, changes, strict=True):
                weights[name] += move - change

    for step, batches in enumerate(steps):
        if step == start:
            agreed = toy.weights(nets[0])
        for subgroup in [workers] if step < start else subgroups:
            parts = [batches[rank] for rank in subgroup if batches[rank] is not None]
            for rank in subgroup if parts else ():
                optimizers[rank].zero_grad()
                toy.loss_of(nets[rank], [torch.cat(column) for column in zip(*parts, strict=True)]).backward()
                if clip is not None:
                    torch.nn.utils.clip_grad_norm_(nets[rank].parameters(), clip)
                optimizers[rank].param_groups[0]["lr"] = base * multiplier(step) * (scale if step >= start else 1)
                optimizers[rank].step()
        if step < start:
            continue
        merge(step)
        for index, names in enumerate(fragments):
            for rank in workers:
                samples[index][rank] += 0 if batches[rank] is None else len(batches[rank][0])
            if (step + 1 - start - (index + 1) * period // len(fragments)) % period == 0:
                counts, samples[index] = samples[index], [0] * len(workers)
                sent = [(name, [weights[name] - agreed[name] for weights in own], counts) for name in names]
                arrivals[step + overlap] = sent if sum(counts) else []
                merge(step)
    return {name: sum(weights[name] for weights in own) / len(own) for name in own[0]}
