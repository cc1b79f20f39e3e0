"""What needs Linux is refused elsewhere, before any worker starts. The other systems are only pretended."""

import os
import socket
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.fabric import accelerators as fabric_accelerators
from lightning.pytorch import accelerators
from toy import QUIET

from lightning_distrain import DistrainFabricStrategy, DistrainStrategy, ParallelExecutor
from lightning_distrain.launch import command, systems
from lightning_distrain.tunnel import client

FRONT_ENDS = {
    "trainer": lambda settings: L.Trainer(strategy=DistrainStrategy(settings), **QUIET),
    "fabric": lambda settings: L.Fabric(strategy=DistrainFabricStrategy(settings), accelerator="cpu"),
    "plain": ParallelExecutor,
}


@pytest.mark.parametrize("make", FRONT_ENDS.values(), ids=FRONT_ENDS)
@pytest.mark.parametrize(("platform", "way_out"), [("win32", "WSL 2"), ("darwin", "a Linux container")])
def test_min_workers_and_several_hosts(make, platform, way_out, monkeypatch):
    monkeypatch.setattr(systems, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(ValueError, match=f"needs Linux.*Leave min_workers out, or use {way_out}"):
        make({"num_workers": 2, "min_workers": 1})
    for name, value in {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"several hosts needs Linux.*this host alone, or use {way_out}"):
        make({})


def test_a_notebook_that_cannot_fork(monkeypatch):
    monkeypatch.setattr(command, "is_interactive", lambda: True)
    monkeypatch.delattr(os, "fork")
    with pytest.raises(ValueError, match="Use one worker, a script, or"):
        FRONT_ENDS["fabric"]({"num_workers": 2}).launch(print)


def test_a_token_without_unix_sockets(monkeypatch):
    monkeypatch.delattr(socket, "AF_UNIX")
    with pytest.raises(ValueError, match="Use WSL 2"):
        client.socket_path("any")


@pytest.mark.parametrize("front_end", [L.Trainer, L.Fabric])
def test_apples_gpu_which_lightning_chooses_by_itself(front_end, monkeypatch):
    for kind in (accelerators.MPSAccelerator, fabric_accelerators.MPSAccelerator):
        monkeypatch.setattr(kind, "is_available", staticmethod(lambda: True))
        monkeypatch.setattr(kind, "parse_devices", staticmethod(lambda _: [0]))
        monkeypatch.setattr(kind, "get_parallel_devices", staticmethod(lambda _: [torch.device("mps", 0)]))
    with pytest.raises(ValueError, match=r"Apple's GPU \(mps\) cannot be used.*accelerator='cpu'"):
        front_end(strategy="distrain")
