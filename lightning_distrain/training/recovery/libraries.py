"""What torch's schedulers need when workers come and go."""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from lightning_distrain.cluster.elastic.job import ElasticJob
from lightning_distrain.patching import replace_on_class


def adapt_schedulers(job: ElasticJob) -> None:
    """Until the job ends."""

    def rates(original: Callable[..., list[Any]], scheduler: OneCycleLR) -> list[Any]:
        """An epoch has more steps on fewer workers, and this scheduler raises after its last."""
        is_over = scheduler.last_epoch >= scheduler.total_steps
        return [group["lr"] for group in scheduler.optimizer.param_groups] if is_over else original(scheduler)

    if OneCycleLR not in job.patches:
        job.patches[OneCycleLR] = replace_on_class(OneCycleLR, "get_lr", rates)


def schedulers_of(optimizers: list[Optimizer]) -> dict[str, LRScheduler]:
    """A hand-written loop does not name them. Two of one class on one optimizer cannot be told apart."""
    classes, found = [LRScheduler], defaultdict(list)
    for known in classes:
        classes += known.__subclasses__()
    for each in gc.get_referrers(*classes):
        if type(each) in classes and hasattr(each, "optimizer"):
            for index, optimizer in enumerate(optimizers):
                if each.optimizer.param_groups is optimizer.param_groups:
                    found[f"{index}:{type(each).__qualname__}"].append(each)
    return {name: same[0] for name, same in found.items() if len(same) == 1}
