"""Local steps in one process, in plain torch: the independent answer."""

import torch
import toy
from torch.utils.data import DataLoader, Subset

# The toy network's tensors in two fragments: its one large matrix, and the rest.
TWO_FRAGMENTS = [["0.weight"], ["0.bias", "3.weight", "3.bias"]]


def shares(size, workers, batch_size=2, epochs=2):
    """For each step, each worker's batch, or None."""
    loaders = [list(DataLoader(Subset(toy.data(size), range(r, size, workers)), batch_size)) for r in range(workers)]
    return [[own[step] if step < len(own) else None for own in loaders] for step in range(len(loaders[0]))] * epochs


def simulate(
    steps, settings, subgroups=None, optimizer=toy.sgd, multiplier=lambda step: 1.0, clip=None, scale=1, net=toy.network
):
    """The mean of the workers' weights at the end."""
    period, local = settings["sync_frequency"], settings["local_steps"]
    workers = range(len(steps[0]))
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
            velocity[name] = local["outer_momentum"] * velocity[name] + mean
            move = local["outer_lr"] * (mean + local["outer_momentum"] * velocity[name])
            agreed[name] += move
            for weights, change in zip(own, changes, strict=True):
                weights[name] += move - change

    for step, batches in enumerate(steps):
        if step == start:
            agreed = toy.weights(nets[0])
        for subgroup in [workers] if step < start else subgroups or [[rank] for rank in workers]:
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
