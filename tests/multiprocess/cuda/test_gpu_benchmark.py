"""The benchmark for a real GPU must work at its first try there. No time is judged."""

import pytest
import triton_kernels
from harness import run_alone

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]


def tables():
    from benchmarks import gpu

    triton_kernels.count_only()
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 8, "vocab_size": 64}
    return gpu.kernels_table(), gpu.steps_table(batch_size=2, rounds=1, **sizes)


def test_it_checks_the_kernels_and_times_every_method():
    kernels, steps = run_alone(tables)
    assert kernels.count("Agrees with the reference") == 2
    assert [line.split(" | ")[0] for line in steps.splitlines()[2:] if " ms | " in line] == [
        *("| No communication", "| Stock DDP", "| torch's fp16 hook", "| torch's PowerSGD hook, rank 4"),
        *("| distrain, uncompressed", "| quantize, 2 bits (the default)"),
    ]
