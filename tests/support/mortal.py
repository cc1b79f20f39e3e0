"""A small job with every kind of collective in it. Its workers can be made to die, and keep a diary."""

import json
import os
import signal
import time
from collections import defaultdict
from pathlib import Path

import lightning as L
import split
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from lightning_distrain.comm.transport import Transport
from lightning_distrain.launch import command, current_job
from lightning_distrain.model_parallel.shard_spec import local_of

SAMPLES, BATCH, EPOCHS = 62, 2, 3
STRATEGIES = {
    "all_reduce": {},
    "compressed": {"gradient_compression": True},
    "powersgd": {"compressor": "powersgd"},
    "parameter_server": {"sync_strategy": "parameter_server", "compressor": "topk"},
    "hierarchical": {"sync_strategy": "hierarchical", "gradient_compression": True},
    "local": {"sync_frequency": 3},
    "streaming": {"sync_frequency": 4, "gradient_compression": True, "local_steps": {"fragments": 2, "overlap": 2}},
    "hierarchical_local": {"sync_strategy": "hierarchical", "sync_frequency": 4, "local_steps": {"overlap": 2}},
    "asynchronous": {"sync_strategy": "asynchronous", "sync_frequency": 2, "local_steps": {"overlap": 1}},
}


def data():
    inputs = torch.randn(SAMPLES, 32, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return TensorDataset(inputs, inputs[:, :2].tanh(), torch.arange(SAMPLES))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.5)


def is_original():
    return os.environ.get("DISTRAIN_RESTART_COUNT", "0") == "0"


def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


def as_in_a_notebook():
    """The workers and their replacements are then forks, which start at once."""
    command.is_interactive = lambda: True


class Fate:
    """``deaths`` has for some workers a place, and how often they get there: a hook's name, or a part of the label of
    a collective that they have begun. The label "" is any."""

    def __init__(self, deaths=None, how=signal.SIGKILL, pace=0.0):
        self._deaths, self._how, self._pace, self._count, self._is_armed = deaths or {}, how, pace, 0, False

    def arm(self):
        if not self._is_armed:
            self._is_armed, count = True, Transport.count

            def counting(transport, label, sent):
                count(transport, label, sent)
                self.reach(label, is_collective=True)

            Transport.count = counting

    def reach(self, place, is_collective=False):
        wanted, count = self._deaths.get(toy.rank(), (None, 0))
        if wanted is not None and is_original() and (wanted in place if is_collective else wanted == place):
            self._count += 1
            if self._count == count:
                die(self._how)
        running = current_job.current_job()
        if (
            place == "forward"
            and not running.is_detached
            and running.placement.world_size < running.founding.world_size
        ):
            time.sleep(self._pace)  # Leaves a replacement the time to come.


class Diary:
    def __init__(self, folder, batch_sharers=1):
        self.folder, self.batch_sharers = Path(folder), batch_sharers

    def write(self, **entry):
        running = current_job.current_job()
        if not running.is_detached:
            with open(self.folder / f"{running.worker_id}.diary", "a") as file:
                print(json.dumps(entry | {"worker": running.worker_id, "time": time.monotonic()}), file=file)

    def watch(self, optimizer, step):
        def note(*_):
            self.write(step=step(), members=current_job.current_job().view.ids, rate=optimizer.param_groups[0]["lr"])

        optimizer.register_step_post_hook(note)

    def entries(self):
        return [json.loads(line) for path in self.folder.glob("*.diary") for line in path.read_text().splitlines()]

    def samples_drawn(self):
        return sum(len(entry.get("samples", ())) for entry in self.entries())

    def steps(self):
        """For each step of a synchronous job: its epoch, its workers' count, their samples, and the applied rate."""
        drawn, applied = defaultdict(lambda: defaultdict(list)), {}
        for entry in self.entries():
            if "samples" in entry:
                drawn[entry["step"]][entry["worker"]].append(entry)
            elif entry["time"] > applied.get(entry["step"], {"time": 0})["time"]:
                applied[entry["step"]] = entry
        assert sorted(applied) == list(range(len(applied)))
        steps = []
        for step, entry in sorted(applied.items()):
            workers = entry["members"][:: self.batch_sharers]
            batches = [batch for member in workers for batch in drawn[step][member]]
            samples = [sample for batch in batches for sample in batch["samples"]]
            steps.append((batches[0]["epoch"], len(workers), samples, entry["rate"]))
        return steps

    def one_process(self, rate=lambda step, workers: 1.0):
        steps = self.steps()
        batches = [data()[samples] for _, _, samples, _ in steps]
        return toy.one_process(batches, optimizer=sgd, multiplier=lambda step: rate(step, steps[step][1]))


def schedule(step):
    return 0.99**step


class Module(toy.Module):
    def __init__(self, fate, diary):
        super().__init__(optimizer=sgd, loss=lambda _, batch: split.loss_of(self.net, batch, self.trainer.strategy))
        self.fate, self.diary, self.mean = fate, diary, MeanMetric()

    def setup(self, stage):
        self.fate.arm()

    def training_step(self, batch):
        samples = [] if self.trainer.strategy.is_stand_in_batch else batch[2].tolist()
        self.diary.write(step=self.global_step, epoch=self.current_epoch, samples=samples)
        self.fate.reach("forward")
        self.log("loss", (loss := super().training_step(batch)), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.fate.reach("validation")
        self.mean.update(torch.full((len(batch[0]),), 7.0, device=batch[0].device))
        self.log("seven", self.mean)
        self.log("val_loss", toy.loss_of(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        self.diary.watch(optimizer := super().configure_optimizers(), lambda: self.global_step)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_end(self):
        if self.device_mesh is not None:
            self.trainer.save_checkpoint(self.diary.folder / "end.ckpt")
        report(self.diary, self.net, self.global_rank, float(self.trainer.callback_metrics.get("seven", 7)))


def report(diary, net, rank, seven):
    parts = {name: local_of(each) for name, each in toy.weights(net).items()}
    torch.save({"weights": parts, "rank": rank, "seven": seven}, diary.folder / f"{os.getpid()}.report")


def reports(folder):
    return sorted((torch.load(path, "cpu") for path in Path(folder).glob("*.report")), key=lambda each: each["rank"])


def loaders():
    return DataLoader(data(), BATCH, shuffle=True), DataLoader(data(), 7)


def fit(settings, folder, fate, epochs=EPOCHS, **options):
    L.seed_everything(0, verbose=False)
    saver = ModelCheckpoint(Path(folder) / "checkpoints", monitor="val_loss", save_last=True)
    options = {"max_epochs": epochs, "callbacks": [saver], "enable_checkpointing": True} | options
    toy.trainer(settings, **options).fit(Module(fate, Diary(folder)), *loaders())


def hand_written(fabric, folder, fate, epochs):
    fate.arm()
    diary, net, mean = Diary(folder), toy.network(), MeanMetric().to(fabric.device)
    model, optimizer = fabric.setup(net, plain := sgd(net.parameters()))
    training, validation = fabric.setup_dataloaders(*loaders())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": training}
    state |= {"epoch": 0, "step": 0, "best": float("inf")}
    fabric.strategy.restore(state)
    diary.watch(plain, lambda: state["step"])
    for epoch in range(state["epoch"], epochs):
        state["epoch"] = epoch
        model.train()
        for batch in training:
            diary.write(
                step=state["step"], epoch=epoch, samples=[] if fabric.strategy.is_stand_in_batch else batch[2].tolist()
            )
            fate.reach("forward")
            optimizer.zero_grad()
            fabric.backward(split.loss_of(model, batch, fabric.strategy))
            optimizer.step()
            scheduler.step()
            state["step"] += 1
        model.eval()
        mean.reset()
        with torch.no_grad():
            for batch in validation:
                fate.reach("validation")
                mean.update(torch.full((len(batch[0]),), 7.0, device=batch[0].device))
                loss = toy.loss_of(model, batch)
        seven = float(mean.compute())
        if (loss := float(fabric.all_reduce(loss))) < state["best"]:
            state["best"] = loss
            fabric.save(Path(folder) / "checkpoints" / "last.ckpt", {"model": model, "optimizer": optimizer})
    if fabric.strategy.config.parallelism != "data":
        fabric.save(Path(folder) / "end.ckpt", {"state_dict": model})
    fabric.barrier()
    report(diary, net, fabric.global_rank, seven)


def loop(settings, folder, fate, epochs=EPOCHS):
    L.seed_everything(0, verbose=False)
    fabric = L.Fabric(accelerator=toy.accelerator(), strategy=toy.DistrainFabricStrategy(settings))
    fabric.launch(hand_written, folder, fate, epochs)


RUN = {"trainer": fit, "fabric": loop}


def supervised(front_end, settings, folder, fate, **options):
    as_in_a_notebook()
    RUN[front_end](settings, folder, fate, **options)
