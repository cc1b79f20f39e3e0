"""A sync policy takes one class and one registration, as docs/architecture.md shows."""

import pytest
import toy
from front_ends import loader
from harness import messages, run_workers
from local_jobs import local, normalised
from local_rule import shares, simulate

from lightning_distrain import DistributedConfig, DistributedDataParallel
from lightning_distrain.local_sgd.policy import SyncPolicy
from lightning_distrain.local_sgd.registry import register_policy


class BlockingMean(SyncPolicy):
    def after_step(self, applied):
        self.steps += 1
        if self.steps % self.period == 0:
            for name, change in self.changes(self.parameters)[0].items():
                mean = self.averager.comm.all_reduce("the mean change", change, "mean")
                self.anchors.move(name, self.parameters[name], self.outer_rate * mean, sent=None)
            self.end_exchange()


def register(outer_rate=1):
    BlockingMean.outer_rate = outer_rate
    register_policy("blocking_mean", BlockingMean)


def train(front_end):
    register()
    return toy.train(front_end, {"sync_strategy": "blocking_mean"})


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
def test_the_mean_of_the_weights_after_each_step_of_sgd_equals_one_process(front_end):
    toy.assert_match(run_workers(2, train, front_end), toy.one_process(toy.combined(toy.data(), 4)))


def resumed_in_mid_period():
    register(outer_rate=0.5)
    settings = {"sync_strategy": "blocking_mean", "sync_frequency": 4}
    first = toy.trainer(settings, max_steps=2)
    first.fit(toy.Module(), loader())
    first.save_checkpoint("saved.ckpt")
    toy.trainer(settings, max_steps=12).fit(module := toy.Module(), loader(), ckpt_path="saved.ckpt")
    return toy.weights(module)


def test_it_resumes_with_its_anchors():
    toy.assert_match(run_workers(2, resumed_in_mid_period), simulate(shares(24, 2), local(4, 0.5, 0)))


def running_mean_after_an_exchange():
    register()
    model = DistributedDataParallel(net := normalised(), {"sync_strategy": "blocking_mean"})
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    toy.loss_of(model, toy.data(4)[toy.rank() :: 2]).backward()
    optimizer.step()
    return net[0].running_mean


def test_its_exchange_averages_the_buffers():
    toy.assert_match(run_workers(2, running_mean_after_an_exchange), toy.data(4)[:][0].mean(0))


def configure(settings):
    register()
    DistributedConfig(sync_strategy="blocking_mean", sync_frequency=2, **settings)


@pytest.mark.parametrize(
    "settings", [{"gradient_compression": True}, {"auto_tune": True}, {"local_steps": {"overlap": 1}}], ids=str
)
def test_settings_that_it_does_not_read_are_refused(settings):
    [message] = messages(1, configure, settings)
    assert "cannot take effect" in message
    assert "blocking_mean" in message
