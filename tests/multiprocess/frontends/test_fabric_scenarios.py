"""The scenarios of Fabric's own docs. Two workers must give what stock Fabric gives in one process."""

import copy
import itertools
import os
from pathlib import Path

import lightning as L
import pytest
import torch
import toy
from harness import free_port, run_alone, run_program, run_workers
from lightning.fabric.loggers import CSVLogger
from torch.utils.data import DataLoader
from toy import data, weights


def workers():
    return int(os.environ.get("WORLD_SIZE", 1))


def options():
    return {"accelerator": "cpu", "strategy": "distrain" if workers() > 1 else "auto"}


def launched(**extra):
    fabric = L.Fabric(**options(), **extra)
    fabric.launch()
    return fabric


def loader(fabric, size=24):
    return fabric.setup_dataloaders(DataLoader(data(size), 4 // workers()))


def train(fabric, model, optimizer, batches=None, loss=toy.loss_of):
    for batch in batches or loader(fabric):
        optimizer.zero_grad()
        fabric.backward(loss(model, batch))
        optimizer.step()
    return weights(model)


def trained(fabric):
    net = toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    train(fabric, model, optimizer)
    return model, optimizer


def subclass_with_run():
    class Job(L.Fabric):
        def run(self):
            return weights(trained(self)[0])

    return Job(**options()).run()


def launch_a_function():
    return L.Fabric(**options()).launch(lambda fabric: weights(trained(fabric)[0]))


def module_and_optimizer_apart():
    fabric = launched(precision="64-true")
    with fabric.init_module():
        net = toy.network()
    model = fabric.setup_module(net)
    optimizer = fabric.setup_optimizers(toy.sgd(model.parameters()))
    # Fabric gives the output in the default dtype.
    return train(fabric, model, optimizer, loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean())


def scheduler_in_setup():
    fabric, net = launched(), toy.network()
    optimizer = toy.sgd(net.parameters())
    model, optimizer, scheduler = fabric.setup(net, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1))
    train(fabric, model, optimizer)
    scheduler.step()
    return train(fabric, model, optimizer)


def lightning_module_with_callbacks_and_logger():
    class Logs(toy.Module):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.log("loss", loss)
            self.fabric.call("on_loss")
            return loss

    class Counter:
        calls = 0

        def on_loss(self):
            self.calls += 1

    counter, module = Counter(), Logs()
    fabric = launched(callbacks=counter, loggers=CSVLogger("."))
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    return train(fabric, model, optimizer, loss=lambda model, batch: model.training_step(batch)), counter.calls


def another_forward_method():
    class Net(torch.nn.Sequential):
        def loss(self, batch):
            return toy.loss_of(self, batch)

    fabric, net = launched(), Net(*toy.network())
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    model.mark_forward_method("loss")
    return train(fabric, model, optimizer, loss=lambda model, batch: model.loss(batch))


def partial_and_raw_checkpoints():
    fabric = launched()
    model, optimizer = trained(fabric)
    state = {"model": model, "optimizer": optimizer, "step": 6}
    fabric.save("part.ckpt", state, filter={"model": lambda name, _: "weight" in name})
    if fabric.is_global_zero:
        torch.save(model.state_dict(), "raw.pt")
    fabric.barrier()
    part, raw = fabric.setup(toy.network()), fabric.setup(toy.network())
    rest = fabric.load("part.ckpt", {"model": part}, strict=False)
    fabric.load_raw("raw.pt", raw)
    return weights(part), weights(raw), rest["step"]


def averaged_copy():
    fabric = launched()
    model, optimizer = trained(fabric)
    twin = copy.deepcopy(model)
    train(fabric, model, optimizer)
    with torch.no_grad():
        return weights(model), twin(data()[:2][0])


def endless_batches():
    fabric, net = launched(), toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    return train(fabric, model, optimizer, itertools.islice(itertools.cycle(loader(fabric)), 15))


def accumulate_and_clip():
    fabric, net = launched(), toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    for index, batch in enumerate(loader(fabric), start=1):
        with fabric.no_backward_sync(model, enabled=index % 3 != 0):
            fabric.backward(toy.loss_of(model, batch) / 3)
        if index % 3 == 0:
            fabric.clip_gradients(model, optimizer, max_norm=0.3)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def collectives():
    fabric = launched()
    with fabric.rank_zero_first():
        if not Path("download").exists():
            assert fabric.is_global_zero
            Path("download").touch()
    own = torch.arange(4.0)[fabric.global_rank :: workers()]
    gathered = fabric.all_gather({"values": own})["values"].flatten().sort().values
    return gathered, fabric.all_reduce([own.sum()], reduce_op="sum"), fabric.broadcast({"rank": fabric.global_rank})


@pytest.mark.parametrize(
    "scenario",
    [
        subclass_with_run,
        launch_a_function,
        module_and_optimizer_apart,
        scheduler_in_setup,
        lightning_module_with_callbacks_and_logger,
        another_forward_method,
        partial_and_raw_checkpoints,
        averaged_copy,
        endless_batches,
        accumulate_and_clip,
        collectives,
    ],
)
def test_two_workers_do_what_one_process_does(scenario):
    toy.assert_match(run_workers(2, scenario), run_alone(scenario))


@pytest.mark.slow
def test_the_fabric_command(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import sys; sys.path.append({os.path.dirname(__file__)!r})\n"
        "import lightning as L, torch, test_fabric_scenarios as here\n"
        "fabric = L.Fabric(strategy='distrain')\n"
        "torch.save(here.weights(here.trained(fabric)[0]), f'{fabric.global_rank}.pt')\n"
    )
    options = ["--accelerator=cpu", "--devices=2", f"--main-port={free_port()}"]
    run_program("fabric", "run", "job.py", *options, cwd=tmp_path, warm=2)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    toy.assert_match(results, toy.one_process(toy.combined(data(), 4, epochs=1)))
