"""Measures the codecs, and the cost of the metrics, on one GPU. It needs no test hosts."""

import logging
import sys
import time
from functools import partial

import torch

from benchmarks import catalogue, micro, report
from benchmarks.methods import loss_of
from benchmarks.telemetry_parts import seconds_inside
from lightning_distrain import DistributedTrainer
from lightning_distrain.app.text import ByteTransformer

_MODELS = {"The text job": (3, 192, 64, 8), "12 layers of width 768, 16 x 512 bytes": (12, 768, 512, 16)}
_STEPS = 50


def cost_row(name: str, is_profiled: bool) -> list[str]:
    layers, width, context, batch_size = _MODELS[name]
    module = ByteTransformer(layers, width, width // 48, context)
    trainer = DistributedTrainer(module, module.make_optimizer(), {"gradient_compression": True})
    text = torch.randint(256, (batch_size, context), device=trainer.executor.device)
    if is_profiled:
        trainer.enable_profiling()

    def train(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(module(text), text)
            trainer.training_step(loss)
        torch.cuda.synchronize()

    train(10)
    before, start = trainer.get_metrics().total_step_seconds, time.perf_counter()
    inside = seconds_inside(partial(train, _STEPS), trainer.get_metrics)
    seconds, told = time.perf_counter() - start, trainer.get_metrics().total_step_seconds - before
    cost = f"{1000 * inside / _STEPS:.2f} ms, {inside / seconds:.2%}"
    return [name + ", profiled" * is_profiled, f"{1000 * seconds / _STEPS:.1f} ms", f"{told / seconds:.1%}", cost]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU that torch can use.")
    logging.disable(logging.INFO)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(report.codecs_table(micro.measure_codecs(catalogue.CODECS, "cuda")), end="\n\n")
    rows = [cost_row(name, is_profiled) for name in _MODELS for is_profiled in (False, True)]
    print(report.table(["Model", "Step", "Sum of the parts, of the clock", "Inside the instruments"], rows))


if __name__ == "__main__":
    main()
