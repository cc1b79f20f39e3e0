"""Hosts whose processors round differently stay together under local steps."""

import sys

import torch
from harness import ROOT, Program, free_port

OLD_PROCESSOR = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2", "ONEDNN_MAX_CPU_ISA": "SSE41"}


def test_without_sending_the_model(tmp_path):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": 2}
    command = sys.executable, ROOT / "tests" / "scripts" / "unlike_host.py"
    with (
        Program(*command, cwd=tmp_path, variables=job | {"NODE_RANK": 0} | OLD_PROCESSOR) as first,
        Program(*command, cwd=tmp_path, variables=job | {"NODE_RANK": 1}) as second,
    ):
        assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    weights, sent, losses = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)
    assert 0 < (weights[0] - weights[1]).norm() < 1e-5 * weights[0].norm()
    assert sent == ([], [])
    assert max(losses) < 0.1  # Without training, it is 1.
