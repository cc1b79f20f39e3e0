"""The weighted mean of named tensors that are all ready at once."""

from collections.abc import Mapping

from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.buckets import Inputs, Offer


class Round:
    """An averaging that starts at once and runs in the background. All workers must have the same names and shapes."""

    def __init__(self, averager: Averager, templates: Mapping[str, Tensor], inputs: Inputs) -> None:
        self._averager, self._templates = averager, templates
        self._buckets = averager.known_plan(templates) or averager.make_plan(templates, templates, set())
        for bucket in self._buckets:
            averager.link.before_start()
            bucket.start(inputs)
        averager.link.start_queued()

    def wait(self, weights: list[float]) -> None:
        self._averager.link.flush()
        for bucket in self._buckets:
            bucket.wait()
        for bucket in self._buckets if any(weights) else ():
            bucket.spread(weights)

    def read(self, weights: list[float]) -> dict[str, Tensor]:
        """Return the means and stage the residuals. The result is empty if all weights are zero."""
        means: dict[str, Tensor] = {}
        for bucket in self._buckets:
            names = list(bucket.templates) if any(weights) else []
            means |= self._averager.read(bucket, names, self._new_like, weights, 1.0)
        return means

    def _new_like(self, name: str) -> Tensor:
        return self._templates[name].new_empty(self._templates[name].shape)


def inputs_of(tensors: Mapping[str, Tensor], weight: float, number: int) -> Inputs:
    offers = {name: Offer(tensor, 1.0) for name, tensor in tensors.items()} if weight else {}
    return Inputs(weight, 1.0, number, offers)
