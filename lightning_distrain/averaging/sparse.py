"""Average a sparse gradient by gathering the rows that each worker touched."""

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import Offer
from lightning_distrain.comm.communicator import Communicator


def average_sparse(
    comm: Communicator, name: str, like: Tensor, offer: Offer | None, weights: list[float], multiplier: float
) -> Tensor:
    indices, values = like.new_empty(0, dtype=torch.long), like.new_empty(0)
    if offer is not None:
        own = offer.tensor.coalesce()
        share = multiplier * weights[comm.rank] / sum(weights)
        indices, values = own.indices(), (own.values() * (offer.factor * share)).to(like.dtype)
    all_indices = comm.all_gather(f"the sparse indices of {name}", indices)
    all_values = comm.all_gather(f"the sparse values of {name}", values)
    senders = [rank for rank, part in enumerate(all_indices) if part.dim() == 2]
    return torch.sparse_coo_tensor(
        torch.cat([all_indices[rank] for rank in senders], dim=1),
        torch.cat([all_values[rank] for rank in senders]),
        like.shape,
        check_invariants=True,
    ).coalesce()
