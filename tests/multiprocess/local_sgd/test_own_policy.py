"""A sync policy takes one class and one registration, as docs/architecture.md shows."""

import pytest
import toy
from harness import run_workers

from lightning_distrain.averaging.consistency import average_differing
from lightning_distrain.local_sgd.policy import SyncPolicy
from lightning_distrain.local_sgd.registry import register_policy


class BlockingMean(SyncPolicy):
    def after_step(self, applied):
        self.steps += 1
        if self.steps % self.period == 0:
            average_differing(self.averager.comm, "the mean of the weights", self.parameters)
            self.end_exchange()


def train(front_end):
    register_policy("blocking_mean", BlockingMean)
    return toy.train(front_end, {"sync_strategy": "blocking_mean"})


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
def test_the_mean_of_the_weights_after_each_step_of_sgd_equals_one_process(front_end):
    toy.assert_match(run_workers(2, train, front_end), toy.one_process(toy.combined(toy.data(), 4)))
