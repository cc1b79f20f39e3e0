"""The jobs and the runs of ``benchmarks.scaling``. Runs in a worker."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.catalogue import SETTINGS
from benchmarks.methods import evaluate, loss_of, on_first, rate_at
from lightning_distrain import DistributedDataParallel
from lightning_distrain.app.text import ByteTransformer, TextData
from lightning_distrain.app.vision import ConvNet, FashionMNISTData
from lightning_distrain.compression.quantize import FINE_ELEMENTS

Batch = tuple[Tensor, Tensor]


class Job(NamedTuple):
    model: Callable[[], nn.Module]
    optimizer: Callable[[list[nn.Parameter], float], torch.optim.Optimizer]
    training: Dataset[Any]
    validation: Dataset[Any]
    batch_size: int
    fine_elements: int = FINE_ELEMENTS
    """Lower for a model that is scaled down, so that its matrices still get two bits."""


class _Logits(nn.Module):
    def __init__(self, folder: str, rank: int) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(not rank).train()
        for block in self.model.transformer.h if rank else ():
            block.attn.c_attn, block.mlp.c_fc = _LoRA(block.attn.c_attn, rank), _LoRA(block.mlp.c_fc, rank)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


class _LoRA(nn.Module):
    def __init__(self, base: nn.Module, rank: int) -> None:
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base, self.down, self.up = base, nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.base(hidden) + self.up(self.down(hidden))


class _Recurrent(nn.Module):
    """An architecture on which no default was chosen, to confirm them."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(256, 64), nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def _adamw(parameters: list[nn.Parameter], rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), fused=True)


def _sgd(parameters: list[nn.Parameter], rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, rate, momentum=0.9, fused=True)


def _next_tokens(windows: Tensor) -> TensorDataset:
    return TensorDataset(windows[:, :-1].long(), windows[:, 1:].long())


def job_named(name: str, source: str) -> Job:
    """``source`` is the folder of the images or of the pretrained model."""
    if name in ("text", "lstm"):
        text = TextData()
        sets = (_next_tokens(each.tensors[0]) for each in (text.training_set, text.validation_set))
        model = _Recurrent if name == "lstm" else lambda: ByteTransformer(layers=2, width=64)
        return Job(model, _adamw, *sets, 4, FINE_ELEMENTS // 9)
    if name == "vision":
        images = FashionMNISTData(source)
        return Job(lambda: ConvNet(hidden=128), _sgd, images.training_set, images.validation_set, 16)
    from transformers import AutoTokenizer

    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # It saves 40% of the time, on processors that have it.
    tokens = torch.tensor(AutoTokenizer.from_pretrained(source)("\n".join(topics.values()), verbose=False).input_ids)
    windows = tokens.unfold(0, 33, 33)
    held_out = torch.arange(len(windows)) % (len(windows) // 64) == 0
    sets = map(_next_tokens, (windows[~held_out], windows[held_out]))
    return Job(lambda: _Logits(source, rank=8 * (name == "lora")), _adamw, *sets, 2)


def _batches(job: Job, workers: int, seed: int) -> Iterator[Batch]:
    """This process's part of the batches of ``workers`` workers. Every method gets the same samples."""
    generator, size = torch.Generator().manual_seed(seed), workers * job.batch_size
    while True:
        for indices in torch.randperm(len(job.training), generator=generator).split(size)[:-1]:
            yield job.training[indices[dist.get_rank() :: dist.get_world_size()]]


def _optimizers(job: Job, method: str, module: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    named = {name: each for name, each in module.named_parameters() if each.requires_grad}
    if method != "muon":
        return [job.optimizer(list(named.values()), rate)]
    matrices = [named.pop(name) for name in list(named) if name.startswith("blocks.") and named[name].dim() == 2]
    muon = torch.optim.Muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    return [muon, job.optimizer(list(named.values()), rate)]


def _run(job: Job, method: str, workers: int, steps: int, rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    model = module = job.model()
    optimizers = _optimizers(job, method, module, rate)
    if method in SETTINGS:
        compressor = {"name": "quantize", "fine_elements": job.fine_elements}
        model = DistributedDataParallel(module, {"compressor": compressor} | SETTINGS[method])
        model.setup_optimizer(*optimizers)
    for step, (inputs, targets) in enumerate(itertools.islice(_batches(job, workers, seed), steps)):
        module.zero_grad()
        loss_of(model(inputs), targets).backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * rate_at(step, steps)
            optimizer.step()
    if model is not module:
        model.sync_parameters()
    result = on_first(evaluate(module, DataLoader(job.validation, 16), is_shared=True))
    if math.isnan(result["loss"]):
        result["loss"] = math.inf  # So that a diverged run is never the best.
    if dist.get_rank() == 0:
        print(f"  {method}, {workers} workers, rate {rate:g}, seed {seed}: {result}", file=sys.stderr, flush=True)
    return result


def sweep(
    source: list[str], methods: list[str], size: int, steps: int, rate: float, seeds: int, tunes: bool
) -> dict[str, dict[str, Any]]:
    """For each method, the runs at its best rate, which is sought on the first seed, and those at ``rate``."""
    torch.set_flush_denormal(True)  # At high rates they would take much of a step's time.
    job, results = job_named(*source), {}
    for method in methods:
        best, runs = rate, {rate: [_run(job, method, size, steps, rate, 0)]}
        while tunes and (untried := [each for each in (best / 2, best * 2) if each not in runs]):
            runs[untried[0]] = [_run(job, method, size, steps, untried[0], 0)]
            best = min(runs, key=lambda each: runs[each][0]["loss"])
        for each in {best, rate} if method in SETTINGS else {best}:
            runs[each] += [_run(job, method, size, steps, each, seed) for seed in range(1, seeds)]
        results[method] = {"rate": best, "runs": runs[best], "at_first_rate": runs[rate]}
    return results
