"""A user's script on a simulated system: ``other_system_job.py PLATFORM FRONT_END...``."""

import sys

import other_system
import torch

platform, *front_ends = sys.argv[1:]
other_system.pretend(platform)

import toy  # noqa: E402

results = [toy.train(front_end, {"num_workers": 2}) for front_end in front_ends]
compressed = toy.train("plain", {"num_workers": 2, "gradient_compression": True, "sync_frequency": 2})
torch.save([results, compressed], f"weights{torch.distributed.get_rank()}.pt")
