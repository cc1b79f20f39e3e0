"""The text job under torchft, as the fault benchmark's peer: a lighthouse, and a replica group for each worker."""

import json
import multiprocessing
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchft.coordination import LighthouseServer

from benchmarks.fault_job import Witness
from lightning_distrain.app.reference import loss
from lightning_distrain.app.text import ByteTransformer, TextData


def train(task: dict[str, Any], rank: int, lighthouse: str) -> None:
    os.environ["RANK"] = str(rank)
    socket.gethostname = lambda: "localhost"  # The machine's name has no address on a test host.
    witness, module = Witness(Path(task["folder"])), ByteTransformer()
    plain = module.make_optimizer()

    def load(state: dict[str, Any]) -> None:
        module.load_state_dict(state["module"])
        plain.load_state_dict(state["optimizer"])

    timeout = {"timeout": timedelta(seconds=task["timeout"])} if "timeout" in task else {}
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(**timeout),
        load,
        lambda: {"module": module.state_dict(), "optimizer": plain.state_dict()},
        min_replica_size=task["settings"]["min_workers"],
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(rank),
        hostname="localhost",
        **timeout,
    )
    optimizer = torchft.Optimizer(manager, plain)
    torch.manual_seed(rank)
    while True:
        for inputs, targets in TextData().train_dataloader():
            before = manager.current_step()
            optimizer.zero_grad()
            loss(module(inputs), targets).backward()
            _average(manager, [each.grad for each in module.parameters() if each.grad is not None])
            optimizer.step()
            if manager.current_step() > before:
                witness.note(workers=manager.num_participants(), rank=rank)


def _average(manager: torchft.Manager, gradients: list[torch.Tensor]) -> None:
    """On gloo, the hook of torchft's own DistributedDataParallel fails an assertion when a peer dies."""
    flat = parameters_to_vector(gradients)
    manager.allreduce(flat).wait()
    vector_to_parameters(flat, gradients)


def launch(task: dict[str, Any]) -> None:
    settings, context = task["settings"], multiprocessing.get_context("spawn")
    # As the torchft_lighthouse command has it. With the class's default, a late worker is left out of each step.
    options = {"join_timeout_ms": 60_000} | task.get("lighthouse", {})
    lighthouse = LighthouseServer("127.0.0.1:29510", settings["min_workers"], **options)
    workers = [
        context.Process(target=train, args=(task, rank, "http://127.0.0.1:29510"))
        for rank in range(settings["num_workers"])
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    lighthouse.shutdown()


if __name__ == "__main__":
    launch(json.loads(sys.argv[1]))
