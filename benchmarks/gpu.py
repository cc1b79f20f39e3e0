"""Checks and measures the package on one GPU, in about ten minutes at most. It needs no test hosts."""

import argparse
import logging
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import catalogue, micro, report
from benchmarks.command import positive
from benchmarks.launch import ROOT
from benchmarks.methods import UNTIMED_STEPS, wrap
from lightning_distrain import ParallelExecutor
from lightning_distrain.compression.kernels.choice import check

METHODS = ["no_communication", "ddp", "fp16", "powersgd", "distrain", "distrain_compressed"]
PARTS = ["kernels", "steps", "codecs", "rejoin", "tests"]
_REJOIN = "a_killed_worker_is_replaced"
_TESTS = {"rejoin": (_REJOIN, 120), "tests": (f"not {_REJOIN}", 330)}
"""The tests of each part, and the seconds after which pytest starts no more of them."""


def kernels_table() -> str:
    """Raises if the Triton kernels do not run or are wrong, where training would only warn."""
    from lightning_distrain.compression.kernels.gpu import TritonBatch

    rows = []
    for bits in (2, 8):
        start = time.perf_counter()
        check(TritonBatch, torch.float32, torch.device("cuda", 0), bits)
        rows.append([f"{bits} bits", "Agrees with the reference", f"{time.perf_counter() - start:.1f} s"])
    return report.table(["Kernels", "Result", "To compile and check"], rows)


def trainer_of(method: str, config: GPT2Config, batch_size: int) -> Callable[[], None]:
    """Return a function that takes one step, under bfloat16 autocast and with fused AdamW."""
    torch.manual_seed(0)
    module = GPT2LMHeadModel(config).cuda()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    model = wrap(method, module, optimizer)
    text = torch.randint(config.vocab_size, (batch_size, config.n_positions)).cuda()

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(text, labels=text, use_cache=False).loss
        loss.backward()
        optimizer.step()

    for _ in range(UNTIMED_STEPS):
        step()
    return step


def steps_table(batch_size: int, rounds: int = 8, methods: list[str] = METHODS, **sizes: Any) -> str:
    """GPT-2 small on one worker, which encodes and decodes but sends nothing. Each method takes turns with stock DDP,
    so that only two models are in memory."""
    executor = ParallelExecutor({"backend": "gpu", "num_workers": 1})
    config, rows = GPT2Config(**sizes), []
    stock = trainer_of("ddp", config, batch_size)
    for method in methods:
        own = stock if method == "ddp" else trainer_of(method, config, batch_size)
        seconds = micro.interleaved({"ddp": stock, method: own}, rounds, repeats=5)
        rows.append(
            [catalogue.NAMES[method], f"{1000 * seconds[method]:.1f} ms", f"{seconds[method] / seconds['ddp']:.1%}"]
        )
        del own
    executor.barrier()
    return report.table([f"{batch_size} x {config.n_positions} tokens", "Step", "Of stock DDP's"], rows)


def codecs_table() -> str:
    return report.codecs_table(micro.measure_codecs(catalogue.CODECS, "cuda"))


def run_tests(selection: str, seconds: int) -> bool:
    options = ["-q", "-m=cuda", f"-k={selection}", "--cases=quick", f"--session-timeout={seconds}", "--numprocesses=4"]
    return subprocess.run([sys.executable, "-m", "pytest", *options], cwd=ROOT).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batch-size", type=positive, default=8, help="for steps; lower it if memory runs out")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"This benchmark needs a GPU and a CUDA build of torch. Torch {torch.__version__} finds none.")
    logging.disable(logging.INFO)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    tables = {"kernels": kernels_table, "steps": partial(steps_table, arguments.batch_size), "codecs": codecs_table}
    failed = []
    for part in arguments.parts:
        print(f"\n### {part}\n", flush=True)
        if part in _TESTS:
            torch.cuda.empty_cache()
            failed += [] if run_tests(*_TESTS[part]) else [part]
            continue
        try:
            print(tables[part](), flush=True)
        except Exception:  # Time on a GPU is scarce, so the other parts still run.
            traceback.print_exc()
            failed.append(part)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
