"""A joiner gets the large tensors while the others train, and so the handover that they wait for is small."""

import os
import time

import growing
import lightning as L
import mortal
import pytest
import torch
import toy
from harness import run_workers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.recovery import feed

WIDTH, STEPS_TOGETHER = 384, 6
COMPRESSED = {"gradient_compression": True}
SETTINGS = {
    "compressed": COMPRESSED,
    "clipped": COMPRESSED | {"max_grad_norm": 0.01, "warmup_steps": 1000},
    "hierarchical": COMPRESSED | {"sync_strategy": "hierarchical"},
    "local steps": COMPRESSED | {"sync_frequency": 3, "local_steps": {"overlap": 1}},
}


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
    fabric = L.Fabric(accelerator="cpu", strategy=toy.DistrainFabricStrategy(settings))
    fabric.launch(train, folder, founders, is_frozen, clips_values)


def share_handed_over(settings, folder, founders, **options):
    """Join, check that all end with the same state, and return the handover's size beside the weights'."""
    variables = growing.hosts(founders + 1, f"{founders}:8")
    run_workers(founders + 1, on_a_host, settings, folder, founders, variables=variables, **options)
    first, *others = (torch.load(path) for path in folder.glob("*.state"))
    assert len(others) == founders
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return int((folder / "handover").read_text()) / (5 * 4 * WIDTH**2)


@pytest.mark.parametrize("founders", [2, 3])
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.slow_grid
def test_the_handover_has_none_of_the_large_tensors(tmp_path, settings, founders):
    assert share_handed_over(SETTINGS[settings], tmp_path, founders) < 0.1


@pytest.mark.slow
def test_a_frozen_base_is_not_sent(tmp_path):
    assert share_handed_over({}, tmp_path, 1, is_frozen=True) < 0.1


@pytest.mark.slow
def test_updates_that_cannot_be_repeated_are_made_up_for_by_the_handover(tmp_path):
    assert 3 < share_handed_over(COMPRESSED, tmp_path, 2, clips_values=True) < 3.1
