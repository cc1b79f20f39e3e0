"""One host of a job that grows: ``join_job.py TASK``. Each worker notes when it has taken each step."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.methods import Job, loss_of
from benchmarks.scaling_parts import job_named
from lightning_distrain import DistributedDataParallel
from lightning_distrain.launch import current_job


def _parts(name: str, source: str) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    if name == "small":
        module, inputs = nn.Linear(64, 64), torch.randn(1 << 16, 64)
        loader = DataLoader(TensorDataset(inputs, inputs.argmax(1)), 4)
        return module, torch.optim.SGD(module.parameters(), 0.1), loader
    if name == "text":
        job = Job.named(name, "")
        return (module := job.model()), module.make_optimizer(), job.data.train_dataloader()
    job = job_named(name, source)
    module = job.model()
    trained = [each for each in module.parameters() if each.requires_grad]
    return module, job.optimizer(trained, 1e-4), DataLoader(job.training, 8, shuffle=True, drop_last=True)


def main(task: dict) -> None:
    torch.set_num_threads(1)
    folder, settings = Path(task["folder"]), task["settings"] | {"recovery": {"max_restarts": 0}}
    if "RANK" not in os.environ:  # The launcher needs no model.
        DistributedDataParallel(nn.Linear(1, 1), settings)
    module, optimizer, loader = _parts(task["job"], task["source"])
    model = DistributedDataParallel(module, settings)
    optimizer, loader = model.setup_optimizer(optimizer), model.setup_dataloader(loader)
    job = current_job.current_job()
    with open(folder / f"{os.getpid()}.log", "w", buffering=1) as log:
        print(json.dumps({"ready": time.monotonic()}), file=log)
        model.restore({"model": model, "optimizer": optimizer, "loader": loader})
        while True:
            for inputs, targets in loader:
                optimizer.zero_grad()
                (loss := loss_of(model(inputs), targets)).backward()
                optimizer.step()
                note = {"time": time.monotonic(), "workers": job.placement.world_size, "failures": job.failures}
                print(json.dumps(note | {"loss": loss.item(), "samples": len(inputs)}), file=log)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
