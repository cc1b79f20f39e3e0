"""The weighted mean of named tensors over all workers, sent bucket by bucket as the tensors become ready."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from lightning_distrain.averaging.buckets import Bucket, Inputs, Offer, Spare
from lightning_distrain.averaging.link import Link
from lightning_distrain.averaging.plan import make_bucket, plan_buckets
from lightning_distrain.averaging.recipe import Recipe
from lightning_distrain.averaging.sparse import average_sparse
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.compression import CompressionSchedule, Compressor, ErrorFeedback
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.schedule import stage_at

Report = dict[str, Any]
"""One worker's part of the header for one exchange."""


class Averager:
    """Holds what persists between the exchanges of one set of tensors: their buckets, order and residuals."""

    def __init__(
        self, link: Link, compressor: Compressor | None = None, schedule: CompressionSchedule | None = None
    ) -> None:
        self.link, self.comm = link, link.comm
        self.updates = 0
        """How many of the results have been applied."""
        self.feedback = ErrorFeedback()
        self.compressor = compressor
        self.compresses = compressor is not None
        self.order: dict[str, int] = {}
        """The order in which worker 0's tensors were first ready."""
        self.unit = 0.0
        """The last exchange's total weight. Like ``order``, it affects how sums round, so checkpoints store both."""
        self.repeated: set[str] = set()
        """Names that this worker has offered twice in one exchange. Their buckets wait until the end."""
        self.recorded: set[str] = set()
        """The names whose latest means are also kept as ``recipes``, for a joiner."""
        self.recipes: dict[str, Recipe] = {}
        self._schedule = schedule or CompressionSchedule()
        self._stages = self._schedule.stages(compressor)
        self._in_force: Compressor | None = None
        self._sparse: set[str] = set()
        self._plans: dict[tuple[str, ...], list[Bucket]] = {}

    def restore(self, order: Iterable[str], unit: float, compressor: Compressor | None) -> None:
        self.unit = unit
        self.order = {name: index for index, name in enumerate(order)}
        self.compressor, self._stages = compressor, self._schedule.stages(compressor)
        self._plans.clear()

    def use(self, compressor: Compressor | None) -> None:
        """Switch to another compressor. The residuals are kept, and sent with the next exchanges."""
        self.restore(self.order, self.unit, compressor)
        self.compresses = compressor is not None

    def relink(self, link: Link, compresses: bool) -> None:
        """Switch to ``link``, and turn compression on or off. Remaining residuals are sent with the next exchange."""
        if link is not self.link:
            for residual in self.feedback.residuals.values():
                residual.mul_(self.link.residual_share)
            self.reconnect(link)
        self.compresses = compresses and self.compressor is not None

    def reconnect(self, link: Link) -> None:
        """Switch to ``link``, and forget the order, plans and total weight, which its workers may not share."""
        self.link, self.comm, self.unit = link, link.comm, 0.0
        for learnt in (self.order, self._plans, self._sparse):
            learnt.clear()

    def forget(self, names: set[str]) -> None:
        """Drop what is known of these tensors, so that tensors of any shape can reuse their names."""
        self.feedback.forget(names)
        self._sparse -= names
        self._plans.clear()

    def compressor_in_force(self) -> Compressor | None:
        return stage_at(self._stages, self.updates) if self.compresses else None

    def known_plan(self, templates: Mapping[str, Tensor]) -> list[Bucket] | None:
        due = self.compressor_in_force()
        if due is not self._in_force:
            self._in_force = due
            self.feedback.may_send_nothing = not isinstance(due, Packed)
            self._plans.clear()
        return self._plans.get(tuple(templates))

    def make_plan(self, templates: Mapping[str, Tensor], arrivals: Iterable[str], sparse: set[str]) -> list[Bucket]:
        for name in (*arrivals, *reversed(list(templates))):
            self.order.setdefault(name, len(self.order))
        self._sparse |= sparse
        dense = sorted((name for name in templates if name not in self._sparse), key=self.order.__getitem__)
        groups = plan_buckets({name: templates[name] for name in dense}, self._in_force)
        self._plans = {names: plan for names, plan in self._plans.items() if templates.keys().isdisjoint(names)}
        self._plans[tuple(templates)] = [self.bucket({name: templates[name] for name in names}) for names in groups]
        return self._plans[tuple(templates)]

    def note_sparse(self, names: set[str]) -> None:
        if not names <= self._sparse:
            self._sparse |= names
            self._plans.clear()

    def read(
        self, bucket: Bucket, names: list[str], spare: Spare, weights: list[float], multiplier: float
    ) -> dict[str, Tensor]:
        """Return the bucket's means with these names, and stage their residuals. Drop its other residuals."""
        means = bucket.read(names, spare, weights, multiplier) if names else {}
        for name in filter(bucket.residuals.__contains__, names):
            self.feedback.stage(name, bucket.residuals.pop(name))
        bucket.release_residuals()
        for name in self.recorded.intersection(means):
            if (recipe := bucket.recipe(name, weights, multiplier)) is not None:
                recipe.note_result(means[name])
                self.recipes[name] = recipe
        return means

    def bucket(self, templates: Mapping[str, Tensor]) -> Bucket:
        return make_bucket(templates, self.link, self.feedback, self._in_force)


class Exchange:
    """One averaging of the tensors. Call ``note_arrivals``, ``offer`` and ``start_ready`` as tensors arrive, then
    ``report``, and then, with every worker's report, ``start_rest``, ``wait`` and ``read``.

    Buckets start in the plan's order on every worker. One whose tensors have all arrived starts early; the others wait
    for the reports, and are left out if no worker has anything for them. Nothing is changed before ``read``.
    """

    def __init__(self, averager: Averager, templates: Mapping[str, Tensor], weight: float) -> None:
        self._averager, self._templates = averager, templates
        self._inputs = Inputs(weight, averager.unit, averager.updates)
        self._plan = averager.known_plan(templates)
        self._started: list[Bucket] = []
        self._early = 0
        self._arrivals: dict[str, None] = {}
        self._lacking: set[str] | None = None
        """The tensors of the next bucket that have not arrived."""
        self._is_held_up = False
        self._sent: set[str] = set()
        self._late: set[str] = set()
        self._dense: set[str] = set()
        self._sparse: set[str] = set()
        self._weights: list[float] = []
        self._sparse_means: dict[str, Tensor] = {}

    @property
    def arrivals(self) -> list[str]:
        return list(self._arrivals)

    @property
    def offers(self) -> list[Offer]:
        """This worker's own values. They are valid between ``start_rest`` and ``read``."""
        return [*self._inputs.offers.values(), *filter(None, self._sparse_offers.values())]

    def has_offer(self, name: str) -> bool:
        return name in self._inputs.offers

    def offer(self, offers: Mapping[str, Offer]) -> None:
        """Set this worker's values for these names, replacing any earlier ones."""
        self._late |= self._sent.intersection(offers)
        self._inputs.offers.update(offers)

    def note_arrivals(self, names: list[str]) -> None:
        """Record that the buckets need not wait for these tensors any more, whether or not there are offers."""
        for name in names:
            if name in self._arrivals:
                self._averager.repeated.add(name)
            self._arrivals[name] = None
        if self._lacking:
            self._lacking.difference_update(names)

    def start_ready(self) -> int:
        """Start the buckets that are ready. Return how many arrivals the next needs at least, or 0 if none is left."""
        if self._plan is None:
            return len(self._templates)
        self._averager.link.stopwatch.poll()
        self._averager.link.poll()
        while self._early < len(self._plan):
            bucket = self._plan[self._early]
            if self._lacking is None:
                self._lacking = bucket.templates.keys() - self._arrivals.keys()
            if self._lacking:
                return len(self._lacking)
            self._is_held_up = self._is_held_up or not all(map(self._is_final, bucket.templates))
            if self._is_held_up:
                return len(self._templates)
            self._start(bucket)
            self._early, self._lacking = self._early + 1, None
        return 0

    def start_all(self) -> None:
        """Start all remaining buckets without waiting for the reports. A GPU collective that only some workers have
        started can block their backward passes, which must end before they report."""
        offers = self._inputs.offers
        for bucket in (self._plan or [])[self._early :]:
            sparse = {
                name: offers.pop(name) for name in bucket.templates if name in offers and offers[name].tensor.is_sparse
            }
            self._start(bucket)
            self._early += 1
            offers.update(sparse)
            self._late.update(sparse)

    def report(self) -> Report:
        offers = self._inputs.offers
        report = {
            "names": zlib.crc32("\0".join(self._templates).encode()),
            "weight": self._inputs.weight,
            "missing": self._bits(name for name in self._templates if name not in offers),
            "sparse": self._bits(name for name, offer in offers.items() if offer.tensor.is_sparse),
            "late": self._bits(self._late),
            "started": self._early,
        }
        if self._plan is None:
            report["arrivals"] = list(self._arrivals) if self._averager.comm.rank == 0 else []
        return {key: value for key, value in report.items() if value}

    def missing(self, report: Report) -> set[str]:
        return self._names(report.get("missing"))

    def start_rest(self, reports: list[Report]) -> None:
        self._weights = [report.get("weight", 0.0) for report in reports]
        for report in reports:
            sparse = self._names(report.get("sparse"))
            self._dense |= self._templates.keys() - self.missing(report) - sparse
            self._sparse |= sparse
            self._late |= self._names(report.get("late"))
        self._sparse -= self._dense
        if self._dense or self._sparse:
            self._averager.unit = sum(self._weights)
            self._inputs.unit = self._inputs.unit or self._averager.unit
            if self._plan is None:
                self._plan = self._averager.make_plan(self._templates, reports[0].get("arrivals", ()), self._sparse)
            self._averager.note_sparse(self._sparse)

        offers = self._inputs.offers
        self._sparse_offers = {name: offers.pop(name, None) for name in self._templates if name in self._sparse}
        offers.update({name: Offer(o.tensor.to_dense(), o.factor) for name, o in offers.items() if o.tensor.is_sparse})
        started_anywhere = max(report.get("started", 0) for report in reports)
        for index, bucket in enumerate((self._plan or [])[self._early :], start=self._early):
            if index < started_anywhere or not self._dense.isdisjoint(bucket.templates):
                self._start(bucket)

    def discard(self) -> None:
        """Finish and drop the started buckets. Use it if the reports show that no worker's pass used the tensors."""
        for bucket in self._started:
            bucket.wait()
            bucket.release_residuals()

    def abandon(self) -> None:
        """Give up the exchange after the backward pass has raised. The link finishes the started transfers later."""
        for bucket in self._started:
            bucket.abandon()

    def wait(self, multiplier: float) -> None:
        """Complete all transfers. The results will be ``multiplier`` times the mean."""
        self._multiplier = multiplier
        # These start only now, as another worker may already have started an early bucket of a later exchange.
        for name in self._templates if not self._dense <= self._sent else ():
            if name in self._dense and name not in self._sent:
                self._start(self._averager.bucket({name: self._templates[name]}))
        self._averager.link.flush()
        for bucket in self._started:
            bucket.wait()
            if not self._late.isdisjoint(bucket.templates):
                bucket.release_residuals()
                bucket.start(self._inputs)
                bucket.wait()
        for bucket in self._started if self._dense else ():
            bucket.spread(self._weights)
        comm = self._averager.comm
        for name, offer in self._sparse_offers.items():
            like = self._templates[name]
            self._sparse_means[name] = average_sparse(comm, name, like, offer, self._weights, multiplier)

    def read(self, spare: Spare) -> dict[str, Tensor]:
        """Return the means of all offered names, and stage the residuals."""
        means = dict(self._sparse_means)
        for bucket in self._started:
            names = [name for name in bucket.templates if name in self._dense]
            means |= self._averager.read(bucket, names, spare, self._weights, self._multiplier)
        return means

    def _is_final(self, name: str) -> bool:
        offer = self._inputs.offers.get(name)
        is_sparse = offer is not None and offer.tensor.is_sparse
        return not is_sparse and name not in self._averager.repeated

    def _start(self, bucket: Bucket) -> None:
        with self._averager.link.stopwatch.timing(Phase.ENCODING):
            self._averager.link.before_start()
            self._started.append(bucket)
            bucket.start(self._inputs)
        self._sent.update(bucket.templates)

    def _bits(self, names: Iterable[str]) -> str:
        chosen = set(names)
        return f"{sum(1 << index for index, name in enumerate(self._templates) if name in chosen):x}" if chosen else ""

    def _names(self, bits: str | None) -> set[str]:
        mask = int(bits or "0", 16)
        return {name for index, name in enumerate(self._templates) if mask >> index & 1} if mask else set()
