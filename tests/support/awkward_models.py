"""Models and optimizers that make the gradient exchange hard."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Awkward(nn.Module):
    """Wide enough for several buckets."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        self.last = nn.Linear(400, 2)
        self.middle, self.other, self.never = (nn.Linear(400, 400) for _ in range(3))
        self.first = nn.Linear(32, 400)
        if kind == "tied":
            self.other.weight = self.middle.weight
        self.double()

    def forward(self, x):
        hidden = self.first(x).tanh()
        if self.kind == "tied":
            hidden = self.other(self.middle(hidden).tanh())
        elif self.kind == "branches":
            rows = zip(x, hidden, strict=True)
            hidden = torch.stack([(self.middle if sample[0] > 0.5 else self.other)(row) for sample, row in rows])
        else:
            for layer in (self.middle, self.other, self.middle):
                hidden = checkpoint(layer, hidden, use_reentrant=self.kind == "reentrant").tanh()
        if self.kind == "late" and (x[:, 0] > 1).any():
            hidden = hidden + 0 * self.never(hidden)
        return self.last(hidden)


def decaying(parameters):
    """Weight decay tells a gradient of zero from none."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=0.1)


class Lookup(nn.Module):
    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.rare = nn.Embedding(50, 2, sparse=True), nn.Embedding(50, 2, sparse=True)
        self.tied = tied
        self.double()

    def forward(self, x):
        ids = (x[:, 1:4].abs() * 10).long()
        rows = [self.rare(own) if sample[0] > 1 else self.table(own) for sample, own in zip(x, ids, strict=True)]
        return torch.stack(rows).sum(1) + (self.table.weight.mean(0) if self.tied else 0)


def sparse_adam(parameters):
    return torch.optim.SparseAdam(list(parameters), lr=0.1)


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)
