"""Averages a backward pass's gradients. Buckets are sent as they fill, and one header at the end decides the rest."""

import json
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging.averager import Report
from lightning_distrain.averaging.buckets import LABEL
from lightning_distrain.averaging.consistency import raise_different_names
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.signals import Signals
from lightning_distrain.errors import Interrupted, ReplicaError
from lightning_distrain.gradients.buffers import Buffers
from lightning_distrain.gradients.expectation import Expectation
from lightning_distrain.gradients.group import GradientGroup, Pass
from lightning_distrain.gradients.registry import ParameterRegistry
from lightning_distrain.log import log
from lightning_distrain.membership.job_store import describe_places


class Reducer:
    def __init__(
        self, link: Link, buffers: Buffers, registry: ParameterRegistry, signals: Signals, find_unused_parameters: bool
    ) -> None:
        self.signals = signals
        self.relink(link, buffers, carries_requests=True)
        self._registry, self._find_unused_parameters = registry, find_unused_parameters
        self._groups: list[GradientGroup] = []
        self._exchanging: list[GradientGroup] = []
        self._early: list[GradientGroup] = []
        """The groups whose buckets may start before the header has told whether any worker has gradients for them."""
        self._pass: Pass | None = None
        self._arrived: list[Tensor] = []
        self._awaited = 1
        self._streams: set[torch.cuda.Stream] = set()
        """The CUDA streams on which this pass has made gradients. Autograd uses those of the forward pass."""
        self._arrival = threading.RLock()
        """A lock, because autograd has a thread for each device."""
        self._warned_of_rates = False
        self.on_shared: Callable[[Communicator], None] = lambda _: None
        """Called when the work so far has reached all workers of the given communicator."""
        self.update_deferral: Callable[[], bool] = lambda: False
        """Returns whether an interrupted exchange has to wait for a lost worker's batches."""
        self.saw_gradient = False
        self.saw_forward = False
        self.starts_before_header = link.comm.backend != "gloo"
        """Whether all workers must start a bucket if one might, as a collective without a partner can block a GPU."""
        self.has_own_collectives = False
        """Whether the model's backward pass has collectives of its own, as ``SyncBatchNorm`` does."""

    @property
    def is_open(self) -> bool:
        return self._pass is not None

    def relink(self, link: Link, buffers: Buffers, carries_requests: bool) -> None:
        self._link, self._comm, self.buffers = link, link.comm, buffers
        self._carries_requests = carries_requests
        self._is_interrupted, self._expectation = True, Expectation()
        self.is_alone = link.comm.world_size == 1
        """Whether there is no other worker. Nothing overlaps with backward then, so gradients are taken at its end."""

    def reconnect(self, link: Link) -> None:
        self.buffers.reconnect(link.comm)
        self.relink(link, self.buffers, self._carries_requests)

    def agree_on_losses(self) -> None:
        """After a reconfiguration, wait until all workers have completed it, so that they may act on it."""
        if self._comm.wide.is_whole_job and not self._comm.job.is_settled:
            self._comm.wide.barrier("the agreement on who is lost")

    def begin(self, backward: Pass, groups: list[GradientGroup], exchanged: Callable[[GradientGroup], bool]) -> None:
        self._pass, self._groups, self.saw_gradient, self._is_interrupted = backward, groups, False, False
        self._arrived, self._awaited, self._streams = [], 1, set()
        for group in groups:
            group.begin(backward, exchanged(group))
        self._exchanging = [group for group in groups if group.exchange is not None]
        self._early = [each for each in self._exchanging if self._may_start_early(each)]

    def take_gradient(self, parameter: Tensor) -> None:
        """Record a finished gradient. Work waits until a bucket may be full, as the CPU's caches are cold here."""
        self.saw_gradient = True
        if self.is_alone:
            self._link.stopwatch.poll()
        elif self._pass is not None:
            with self._arrival:
                self._arrived.append(parameter)
                if parameter.is_cuda:
                    self._streams.add(torch.cuda.current_stream(parameter.device))
                if len(self._arrived) >= self._awaited:
                    self._wait_for_other_streams()
                    self._offer_arrived()
                    self._start_ready()

    @torch.no_grad()
    def finish(self, demanded: Collection[GradientGroup] = ()) -> bool:
        """Complete the exchange, leave the averages in ``.grad``, and return whether there were any.

        A ``demanded`` group is exchanged even if the pass did not reach it.
        """
        try:
            self._wait_for_other_streams()
            self._offer_arrived()
            averaged = self._settle(demanded) if self._exchanging else []
        except BaseException:
            self.abandon()
            raise
        self._pass = None
        for group in self._groups:
            if group.exchange is None or group in averaged:
                group.end()
            else:
                group.end_untouched()
        return bool(averaged)

    @torch.no_grad()
    def abandon(self) -> None:
        """Restore the gradients to what they were before the pass."""
        if self._pass is not None:
            self._pass = None
            for group in self._groups:
                if group.exchange is not None:
                    group.exchange.abandon()
                group.end_untouched()

    def _wait_for_other_streams(self) -> None:
        """Order the current stream after the gradients, and the copies into buckets, that other streams make."""
        if len(self._streams) > 1:
            current = torch.cuda.current_stream()
            for stream in self._streams - {current}:
                current.wait_stream(stream)

    def _may_start_early(self, group: GradientGroup) -> bool:
        return not self.starts_before_header or self._expectation.expects(weakref.ref(group))

    def _offer_arrived(self) -> None:
        arrived, self._arrived = self._arrived, []
        by_group: dict[GradientGroup, list[str]] = {
            group: [] for group in self._exchanging if group.exchange is not None
        }
        for group, name in filter(None, map(self._registry.place_of, arrived)):
            if group in by_group and name in group.active:
                by_group[group].append(name)
        for group, names in by_group.items():
            group.offer(names)

    def _start_ready(self) -> None:
        # To keep one order on all workers, a group's buckets start only after those of all earlier groups.
        # An unused parameter would put a bucket before the model's collective on one GPU, and after it on another.
        must_wait = self.starts_before_header and self.has_own_collectives and self._find_unused_parameters
        try:
            for group in () if self._is_interrupted or must_wait else self._early:
                if group.exchange is not None and (awaited := group.exchange.start_ready()):
                    self._awaited = 1 if self._link.needs_polling else awaited
                    break
        except Interrupted:
            self._is_interrupted = True  # Backward goes on, and the exchange is repeated after it.

    def _settle(self, demanded: Collection[GradientGroup]) -> list[GradientGroup]:
        assert self._pass is not None
        if (outcome := self._comm.job.retry_on_reconfigure(lambda: self._attempt(demanded))) is None:
            for group in self._exchanging:
                group.exchange = None  # The reconfiguration ended its transfers, so the pass becomes a local one.
            return []
        averaged, headers = outcome
        self._expectation.record(map(weakref.ref, averaged))
        self.saw_forward &= self._pass.weight is None
        self.signals.agree(*(header.get("requests", ()) for header in headers))
        self.on_shared(self._comm)
        return averaged

    def _attempt(self, demanded: Collection[GradientGroup]) -> tuple[list[GradientGroup], list[dict[str, Any]]] | None:
        self.agree_on_losses()
        if self._is_interrupted and self.update_deferral():
            return None
        return self._comm.wide.commit(lambda: self._exchange(demanded), is_step=True)

    def _exchange(self, demanded: Collection[GradientGroup]) -> tuple[list[GradientGroup], list[dict[str, Any]]]:
        assert self._pass is not None
        for group in self._exchanging if self.is_alone or self._is_interrupted else ():
            group.offer_again()
        all_headers = self._share_header(demanded)
        headers, touched = self._comm.own_of(all_headers), []
        for index, group in enumerate(self._exchanging):
            if not all(header["groups"][index].get("untouched") for header in all_headers):
                touched.append((group, [header["groups"][index] for header in headers]))

        for group, reports in touched:
            assert group.exchange is not None
            group.exchange.start_rest(reports)
        for group in self._exchanging:
            assert group.exchange is not None
            if any(group is each for each, _ in touched):
                group.exchange.wait(self._pass.loss_scale)
            else:
                group.exchange.discard()
        is_mixed = len({"forward" in header for header in headers}) > 1
        for group, reports in touched:
            group.had_pass = self._pass.weight is not None if is_mixed else None
            if not self._find_unused_parameters:
                group.check_all_used(reports)
            self.equalise_rates(group, reports, self._comm)
        source = next((rank for rank, header in enumerate(headers) if not header.get("no_data")), 0)
        self.buffers.synchronise([header.get("buffers", []) for header in headers], source)
        return [group for group, _ in touched], all_headers

    def _share_header(self, demanded: Collection[GradientGroup]) -> list[dict[str, Any]]:
        assert self._pass is not None
        started = self._early if self.starts_before_header and not self._is_interrupted else []
        header: dict[str, Any] = {
            "groups": [group.report(group in demanded, starts_all=group in started) for group in self._exchanging],
            "buffers": self.buffers.newly_changed(),
            "abandoned": len(self._link.abandoned),
            "no_data": not self._pass.factor,
            "requests": sorted(self.signals.pending) if self._carries_requests else [],
        }
        header = {key: value for key, value in header.items() if value}
        if self._pass.weight is not None:
            header["forward"] = self.saw_forward
        body = json.dumps(header, separators=(",", ":")).encode()
        headers = [json.loads(body or b"") for body in self._comm.wide.post(LABEL, body)]
        self._check_same_parameters(headers)
        self._check_same_step(headers)
        self._check_same_abandoned(headers)
        self._link.finish_abandoned()
        return headers

    def _check_same_abandoned(self, headers: list[dict[str, Any]]) -> None:
        counts = [header.get("abandoned", 0) for header in headers]
        if len(set(counts)) > 1:
            raise ReplicaError(
                f"A backward pass raised on worker {self._comm.wide.ranks[counts.index(max(counts))]} after some of "
                "its gradients had left, and not at the same point on the others. Training cannot go on after that "
                "error is caught.",
                on_all_workers=True,
            )

    def _check_same_step(self, headers: list[dict[str, Any]]) -> None:
        steps = [[report["steps"] for report in header["groups"]] for header in headers]
        forwards = {header["forward"] for header in headers if "forward" in header}
        if len(forwards) > 1 or any(counts != steps[0] for counts in steps):
            places = [
                f"after {counts} optimizer steps"
                + ", in a pass that bypassed the model" * (not header.get("forward", 1))
                for counts, header in zip(steps, headers, strict=True)
            ]
            raise ReplicaError(
                f"The workers' backward passes do not belong together: "
                f"{describe_places(places, self._comm.wide.ranks)}. Every worker must call step. "
                "For a gradient that only one worker wants, use torch.autograd.grad.",
                on_all_workers=True,
            )

    def _check_same_parameters(self, headers: list[dict[str, Any]]) -> None:
        trainable = [[report.get("names") for report in header["groups"]] for header in headers]
        if any(names != trainable[0] for names in trainable):
            raise_different_names(self._comm.wide, {name for group in self._exchanging for name in group.active})

    def equalise_rates(self, group: GradientGroup, reports: list[Report], comm: Communicator) -> None:
        """Give all workers worker 0's learning rates if they differ, as when a scheduler follows a local metric."""
        if group.optimizer is None or len({report["rates"] for report in reports}) == 1:
            return
        rates = comm.all_gather_object("the agreement on learning rates", group.rates())[0]
        for each, rate in zip(group.optimizer.param_groups, rates, strict=True):
            each["lr"] = each["lr"].fill_(rate) if isinstance(each["lr"], Tensor) else rate
        if not self._warned_of_rates and comm.job.placement.rank == 0:
            log.warning(
                "The workers' learning rates differ, so all take worker 0's. "
                "Step schedulers on every worker, with metrics that are reduced over all of them."
            )
        self._warned_of_rates = True
