"""What torch's schedulers need when workers come and go."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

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
