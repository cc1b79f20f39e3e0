"""A job with large tensors that a host joins, and that notes the size of the handover."""

import os
import time

import growing
import lightning as L
import mortal
import torch
import toy
from harness import run_workers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.recovery import feed

WIDTH, STEPS_TOGETHER = 384, 6


def note_handovers(folder):
    send_recv = Communicator.send_recv

    def noting(comm, label, data, sources):
        if data:
            (folder / "handover").write_text(str(len(data)))
        return send_recv(comm, label, data, sources)

    Communicator.send_recv = noting


def train(fabric, folder, founders, is_frozen, clips_values):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(5)), nn.Linear(WIDTH, 2))
    net[1:-1].requires_grad_(not is_frozen)
    model, optimizer = fabric.setup(net, plain := torch.optim.AdamW(net.parameters(), 1e-4))
    inputs = torch.randn(100_000, 8)
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(inputs, inputs[:, :2].tanh()), 4))
    fabric.strategy.restore(state := {"model": model, "optimizer": optimizer, "together": 0})
    for inputs, targets in loader:
        (folder / "come").touch()
        time.sleep(0.03)
        optimizer.zero_grad()
        fabric.backward(nn.functional.mse_loss(model(inputs), targets))
        if clips_values:
            nn.utils.clip_grad_value_(net.parameters(), 1e-5)
        optimizer.step()
        state["together"] += fabric.world_size > founders
        if state["together"] == STEPS_TOGETHER:
            break
    local = fabric.strategy._engine.replica.local
    moments = [plain.state[each][key] for each in net.parameters() if each.requires_grad for key in ("exp_avg", "step")]
    shared = [each.data for each in net.parameters()] + moments
    torch.save(shared if local is None else dict(local.anchors), folder / f"{os.getpid()}.state")


def on_a_host(settings, folder, founders, is_frozen=False, clips_values=False):
    feed._FIRST_BACKLOG = 1  # So that the parameters leave at different steps.
    mortal.as_in_a_notebook()
    note_handovers(folder)
    growing.wait_until_asked(folder, founders)
    fabric = L.Fabric(accelerator=toy.accelerator(), strategy=toy.DistrainFabricStrategy(settings))
    fabric.launch(train, folder, founders, is_frozen, clips_values)


def share_handed_over(settings, folder, founders, place=list, **options):
    """Join, check that all end with the same state, and return the handover's size beside the weights'."""
    variables = place(growing.hosts(founders + 1, f"{founders}:8"))
    run_workers(founders + 1, on_a_host, settings, folder, founders, variables=variables, **options)
    first, *others = (torch.load(path, "cpu") for path in folder.glob("*.state"))
    assert len(others) == founders
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return int((folder / "handover").read_text()) / (5 * 4 * WIDTH**2)
