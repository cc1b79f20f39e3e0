"""A user's own Hydra app on our schema."""

import hydra
import torch
import toy
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base="1.3")
def main(cfg):
    weights = toy.train("trainer", cfg.distributed)
    torch.save(weights, f"{HydraConfig.get().runtime.output_dir}/weights{torch.distributed.get_rank()}.pt")


main()
