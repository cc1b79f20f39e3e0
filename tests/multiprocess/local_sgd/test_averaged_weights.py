"""Under local steps, whatever is validated, saved or left in the model is the mean of the workers' weights."""

import copy
import time

import lightning as L
import pytest
import torch
import toy
from harness import Raised, outcomes, run_workers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from toy import assert_match, data, rank

LOCAL, DECAY = {"sync_frequency": 4, "local_steps": {"outer_optimizer": "average"}}, 0.7


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def mean_weights_by_step(steps):
    """Two workers that step alone, and take their mean after every fourth step."""
    nets = [toy.network(), toy.network()]
    for step in range(steps):
        for worker, net in enumerate(nets):
            toy.one_process([data()[4 * step + worker : 4 * step + 4 : 2]], net, plain_sgd)
        mean = {name: (each + nets[1].state_dict()[name]) / 2 for name, each in nets[0].state_dict().items()}
        for net in nets if step % 4 == 3 else ():
            net.load_state_dict(mean)
        yield mean


def running_average(steps):
    average, *later = mean_weights_by_step(steps)
    for mean in later:
        average = {name: DECAY * each + (1 - DECAY) * mean[name] for name, each in average.items()}
    return average


class OwnAverage(L.Callback):
    """Keeps tensors in a dictionary, as many hand-written callbacks do."""

    def on_train_batch_end(self, trainer, module, *_):
        now = copy.deepcopy(module.state_dict())
        earlier = getattr(self, "average", now)
        self.average = {name: DECAY * earlier[name] + (1 - DECAY) * each for name, each in now.items()}

    def on_validation_start(self, trainer, module):
        self.own = copy.deepcopy(module.state_dict())
        module.load_state_dict(self.average)

    def on_validation_end(self, trainer, module):
        module.load_state_dict(self.own)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = self.average


class Validated(toy.Module):
    def validation_step(self, batch):
        self.validated = toy.weights(self)


def with_averaging(kind):
    module = Validated(optimizer=plain_sgd)
    callbacks = [EMAWeightAveraging(decay=DECAY) if kind == "lightning" else OwnAverage(), ModelCheckpoint(".", "last")]
    trainer = toy.trainer(LOCAL, max_epochs=1, enable_checkpointing=True, callbacks=callbacks)
    trainer.fit(module, DataLoader(data(), 2), DataLoader(data(), 2))
    return module.validated, {
        name.removeprefix("net."): each for name, each in torch.load("last.ckpt")["state_dict"].items()
    }


@pytest.mark.parametrize("kind", ["lightning", "own"])
def test_a_callback_validates_and_saves_the_average_of_the_mean_weights(kind):
    validated, saved = zip(*run_workers(2, with_averaging, kind), strict=True)
    assert_match(validated + saved, running_average(6))


def loop(front_end, last_step, failing_rank=None):
    net = toy.network()
    model, optimizer, loader, backward, owner = toy.set_up(
        front_end, LOCAL, net, plain_sgd(net.parameters()), DataLoader(data(), 2)
    )
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        backward(toy.loss_of(model, batch))
        optimizer.step()
        average.update_parameters(net)
        if rank() == failing_rank:
            raise OSError("the disk is full")
        if step == last_step:
            time.sleep(rank())
            break
    left = toy.weights(net)
    if front_end == "fabric":
        owner.save_checkpoint("end.ckpt", {"average": average})
    return left, toy.weights(average.module)


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
@pytest.mark.parametrize("last_step", [2, 5])
def test_break_leaves_the_mean_weights_in_the_model(front_end, last_step):
    left, averages = zip(*run_workers(2, loop, front_end, last_step), strict=True)
    assert_match(left, list(mean_weights_by_step(last_step + 1))[-1])
    if front_end == "fabric":
        assert_match(averages, running_average(last_step + 1))


@pytest.mark.slow
def test_an_exception_on_one_worker_is_not_taken_for_a_break():
    other, failed = outcomes(2, loop, "fabric", 5, failing_rank=1)
    assert isinstance(other, Raised)
    assert (failed.message, "the disk is full" in other.message) == ("the disk is full", True)
