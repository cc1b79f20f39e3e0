"""The Triton kernels: in Triton's interpreter, compiled for two kinds of GPU, and on a GPU if there is one."""

import os
import re

import harness
import pytest
import simulated_gpu
import torch
import toy
import triton_kernels
from feedback_rule import each_encodes, simulate
from gpu_jobs import on_gpus
from harness import run_alone
from kernel_cases import CPU, check_kernels, check_special_values, lay_out
from torch.utils.data import DataLoader

from lightning_distrain.compression.kernels.choice import kernels_for
from lightning_distrain.compression.quantize import QuantizeCompressor

pytestmark = pytest.mark.skipif(os.uname().sysname != "Linux", reason="Triton is for Linux")
SHAPES = [(133, 40), (17, 300), (1031,), (16, 16), (16, 16), (1,)]
each_variant = pytest.mark.parametrize(
    ("bits", "dtype"), [(8, torch.float32), (2, torch.float32), (1, torch.float64), (4, torch.float32)], ids=str
)


def triton_batch():
    from lightning_distrain.compression.kernels.gpu import TritonBatch

    return TritonBatch


def interpreted(bits, dtype):
    triton_kernels.interpret()
    check_kernels(triton_batch(), SHAPES, bits, dtype)
    if dtype == torch.float64:  # The test on a GPU has them in float32.
        check_special_values(triton_batch(), dtype)
    return True


@each_variant
def test_interpreted_kernels_follow_the_formula(bits, dtype):
    assert run_alone(interpreted, bits, dtype)


def compiled(capability, bits, dtype):
    """The PTX and the size of the machine code of each kernel that an encoding and a decoding launch."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    found = {}

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        constants = {name: kwargs.pop(name) for name in kernel.arg_names if name in kwargs}
        types = {
            each.name: each.annotation_type or mangle_type(arg) for each, arg in zip(kernel.params, args, strict=False)
        }
        source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), kwargs)
        found[binary.name] = binary.asm["ptx"], len(binary.asm["cubin"])

    os.environ["TRITON_CACHE_DIR"], JITFunction.run = os.getcwd(), compile_only
    segments, gaps = lay_out(SHAPES, bits)
    batch, messages = triton_batch()(segments, dtype, CPU, bits), torch.zeros((2, len(gaps)), dtype=torch.uint8)
    batch.encode(messages[0], {}, {}, {})
    batch.decode(messages, [0.5, 0.5], {})
    return found


@pytest.mark.parametrize("capability", [80, 90])
@each_variant
def test_the_kernels_compile_and_decode_without_fused_or_flushing_arithmetic(capability, bits, dtype):
    kernels = run_alone(compiled, capability, bits, dtype)
    assert kernels.keys() == {"fit_rows", "fit_columns", "quantize", "combine"}
    assert all(f".target sm_{capability}" in ptx and size > 0 for ptx, size in kernels.values())
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|fma|mad)\.[a-z.]*f(?:32|64)\b", kernels["combine"][0]))
    assert arithmetic
    assert all(re.fullmatch(r"(add|sub|mul)\.rn\.f..", each) for each in arithmetic), arithmetic


def on_a_gpu(bits):
    if simulated_gpu.is_installed():
        triton_kernels.interpret()
    device = torch.device("cuda", 0)
    kind = kernels_for(torch.float32, device, bits)
    check_kernels(
        kind, SHAPES if simulated_gpu.is_installed() else [*SHAPES, (3000, 768)], bits, torch.float32, 0, device
    )
    check_special_values(kind, torch.float32, device)
    return kind.__name__


@pytest.mark.cuda
@pytest.mark.slow
def test_a_gpu_takes_the_kernels_once_they_have_passed_their_check():
    for bits in [2] if harness.gpus == "simulated" else [1, 2, 4, 8]:
        assert run_alone(on_a_gpu, bits) == "TritonBatch"


def fit(is_broken):
    triton_kernels.interpret()
    if is_broken:
        triton_batch().encode = lambda *_: None
    module = toy.Module()
    toy.trainer({"gradient_compression": True}, accelerator="cuda", max_epochs=2).fit(
        module, DataLoader(toy.data(7), 2)
    )
    return toy.weights(module), kernels_for(torch.float64, torch.device("cuda", toy.rank()), 8).__name__


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("is_broken", "used"), [(True, "TorchBatch"), (False, "TritonBatch")])
def test_training_equals_its_simulation_whether_or_not_the_kernels_pass_their_check(is_broken, used):
    weights, kinds = zip(*on_gpus(fit, is_broken), strict=True)
    assert kinds == (used, used)
    toy.assert_match(weights, simulate(each_encodes(QuantizeCompressor()), 7, 2), 1e-6)
