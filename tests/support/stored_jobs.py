"""The jobs whose checkpoints are in ``stored/``. Files that a release wrote are never written again.

For a new format version or kind: python tests/support/stored_jobs.py <kind>...
"""

import shutil
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
import toy
from harness import ROOT, run_hosts, run_workers
from scripted_link import script_link
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import DistributedDataParallel, export_checkpoint
from lightning_distrain.checkpoint import worker_files
from lightning_distrain.checkpoint.schema import FORMAT_VERSION
from lightning_distrain.telemetry import tuner

FOLDER = ROOT / "tests" / "stored"
SAVED_AT, STEPS = 7, 16
TWO_BITS = {"compressor": {"name": "quantize", "min_elements": 0, "fine_elements": 0}}
STREAMED = TWO_BITS | {"sync_frequency": 4, "local_steps": {"fragments": 2, "overlap": 2, "outer_momentum": 0.5}}
TENSOR = {"plan": {"net.0": "colwise", "net.2": "rowwise"}, "group_size": 2}
SHARDED = {"group_size": 2, "distributed_checkpoint": True}


def waves(*shape, phase):
    """The same on any machine, unlike normal random numbers."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 + phase).sin().view(shape)


class Module(toy.Module):
    def __init__(self, is_order_free=False):
        net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).double()
        for index, parameter in enumerate(net.parameters()):
            parameter.data = waves(*parameter.shape, phase=index) / 3
        if is_order_free:
            super().__init__(
                net, lambda each: torch.optim.SGD(each, 0.1), lambda _, batch: batch[0].sum(0) @ net[0].bias
            )
        else:
            super().__init__(net, lambda each: torch.optim.AdamW(each, 0.01, eps=1e-4), noisy_loss)


def noisy_loss(net, batch):
    return toy.loss_of(net, batch) * (1 + torch.rand(()))


def loader():
    return DataLoader(TensorDataset(waves(32, 8, phase=5), waves(32, 2, phase=6)), 2, shuffle=True)


def trainer(settings, steps, resume_from):
    module = Module(is_order_free=settings.get("sync_strategy") == "asynchronous")
    fitter = toy.trainer(settings, max_steps=steps)
    fitter.fit(module, loader(), ckpt_path=resume_from)
    fitter.save_checkpoint("end.ckpt")


def tuned(settings, steps, resume_from):
    script_link(1e9 if resume_from else 1e3)
    tuner.Watch.is_due = lambda _: False
    trainer(settings, steps, resume_from)


def apart(settings, steps, resume_from):
    worker_files.MOST_BYTES_SENT = 0
    trainer(settings, steps, resume_from)


def train(module, optimizer, batches, steps, state, backward):
    while state["step"] < steps:
        for batch in batches:
            optimizer.zero_grad()
            backward(noisy_loss(module, batch))
            optimizer.step()
            state["step"] += 1
            if state["step"] == steps:
                break


def fabric(settings, steps, resume_from):
    launched, module = toy.fabric(settings), Module()
    net, optimizer = launched.setup(module.net, module.configure_optimizers())
    state = {"state_dict": net, "optimizer": optimizer, "loader": launched.setup_dataloaders(loader()), "step": 0}
    if resume_from:
        launched.load(resume_from, state)
    train(net, optimizer, state["loader"], steps, state, launched.backward)
    launched.save("end.ckpt", state)


def plain(settings, steps, resume_from):
    module = Module()
    model = DistributedDataParallel(module.net, settings)
    optimizer, batches = model.setup_optimizer(module.configure_optimizers()), model.setup_dataloader(loader())
    state = torch.load(resume_from, weights_only=True) if resume_from else {"step": 0}
    if resume_from:
        module.net.load_state_dict(state["state_dict"])
        model.load_training_state(state["training"])
    train(model, optimizer, batches, steps, state, torch.Tensor.backward)
    state |= {"training": model.training_state(), "state_dict": model.whole_state_dict()}
    if model.executor.is_master:
        torch.save(state, "end.ckpt")


def restored(settings, steps, resume_from):
    """The loop's own values end up in the weights. Format 1 did not store them, so they are given here."""
    launched, module = toy.fabric(settings | {"recovery": {"resume_folder": "resume"}}), Module()
    if resume_from:
        Path("resume").mkdir(exist_ok=True)
        shutil.copy(resume_from, f"resume/{toy.rank()}.ckpt")
        launched.barrier()
    net, optimizer = launched.setup(module.net, module.configure_optimizers())
    batches, is_format_1 = launched.setup_dataloaders(loader()), "version1" in str(resume_from)
    state = {"model": net, "optimizer": optimizer, "loader": batches, "epoch": 0}
    state |= {"step": SAVED_AT, "total": 30.20015898413064} if is_format_1 else {"step": 0, "total": 0.0}
    assert launched.strategy.restore(state) == bool(resume_from)
    for epoch in range(state["epoch"], 2):
        state["epoch"] = epoch
        for batch in batches:
            optimizer.zero_grad()
            launched.backward(loss := noisy_loss(net, batch) + state["total"] * module.net[2].bias.sum() / 100)
            optimizer.step()
            state["step"] += 1
            state["total"] += 5 * float(launched.all_reduce(loss.detach()))
            if state["step"] == steps == SAVED_AT:
                launched.save("own.ckpt", {"optimizer": optimizer})
    launched.save("end.ckpt", {"state_dict": net})
    if steps == SAVED_AT and launched.is_global_zero:
        shutil.copy(f"resume/recovery-step={SAVED_AT}.ckpt", "end.ckpt")


KINDS = {
    "trainer": (trainer, 2, {"compressor": {"name": "powersgd", "rank": 1, "min_elements": 0}, "warmup_steps": 12}),
    "local_steps": (trainer, 2, STREAMED),
    "isotropic": (trainer, 2, TWO_BITS | {"sync_frequency": 4, "local_steps": {"fragments": 2, "overlap": 2}}),
    "worker_files": (apart, [1, 1], TWO_BITS | {"sync_frequency": 4}),
    "asynchronous": (trainer, 2, {"sync_strategy": "asynchronous", "sync_frequency": 2}),
    "auto_tune": (tuned, 2, {"auto_tune": True, "gradient_compression": False}),
    "fabric": (fabric, 2, TWO_BITS | {"gradient_accumulation_steps": 2}),
    "plain": (plain, 2, TWO_BITS | {"sync_strategy": "hierarchical"}),
    "recovery": (restored, 2, TWO_BITS | {"min_workers": 1}),
    "split": (trainer, 4, STREAMED | {"parallelism": "hybrid", "model_parallel": TENSOR}),
    "folder": (trainer, 4, TWO_BITS | {"parallelism": "hybrid", "model_parallel": SHARDED}),
}


def _work(kind, steps, resume_from, target):
    L.seed_everything(5 * bool(resume_from), verbose=False)
    job, _, settings = KINDS[kind]
    job(settings, steps, resume_from)
    if toy.rank() == 0:
        shutil.move("end.ckpt", target)
        if Path("end.ckpt.workers").exists():
            shutil.move("end.ckpt.workers", f"{target}.workers")


def run(kind, steps, target, resume_from=None):
    workers = KINDS[kind][1]
    (run_hosts if isinstance(workers, list) else run_workers)(workers, _work, kind, steps, resume_from, target)
    return target


def weights_in(path):
    if path.is_dir():
        export_checkpoint(path, path := path.with_suffix(".file"))
    return dict(torch.load(path, weights_only=True)["state_dict"])


def store(kind):
    (folder := FOLDER / f"version{FORMAT_VERSION}" / kind).mkdir(parents=True)
    run(kind, SAVED_AT, folder / "saved.ckpt")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(weights_in(run(kind, STEPS, Path(scratch) / "end.ckpt")), folder / "uninterrupted.pt")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        store(name)
