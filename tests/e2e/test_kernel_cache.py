"""The CPU's kernels give the same answer whatever has happened to Numba's cache or settings."""

import sys

import pytest
import torch
from compressor_cases import round_trip
from harness import run_program

from lightning_distrain.compression import default_compressor

SCRIPT = """
import torch
from lightning_distrain.compression import default_compressor
codec, tensor = default_compressor(), torch.load("tensor.pt")
torch.save(codec.decode(codec.encode(tensor), tensor), "decoded.pt")
"""


@pytest.mark.parametrize("trouble", ["damaged", "disabled"])
def test_compression_works(trouble, tmp_path):
    torch.save(tensor := torch.randn(40, 50, generator=torch.Generator().manual_seed(0)), tmp_path / "tensor.pt")
    variables = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NUMBA_DISABLE_JIT": int(trouble == "disabled")}
    output = run_program(sys.executable, "-c", SCRIPT, cwd=tmp_path, variables=variables)
    if trouble == "damaged":
        files = list(tmp_path.rglob("*.nbc"))
        assert len(files) == 2
        for path in [*files, tmp_path / "decoded.pt"]:
            path.write_bytes(path.read_bytes()[:100])
        output = run_program(sys.executable, "-c", SCRIPT, cwd=tmp_path, variables=variables)
    assert ("NUMBA_DISABLE_JIT is set" in output) == (trouble == "disabled")
    torch.testing.assert_close(torch.load(tmp_path / "decoded.pt"), round_trip(default_compressor(), tensor))
