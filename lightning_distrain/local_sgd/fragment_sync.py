"""One fragment's exchange, which may overlap the next steps, and is repeated if workers are lost meanwhile."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.buckets import Inputs
from lightning_distrain.averaging.consistency import raise_different_names
from lightning_distrain.averaging.norms import sketches
from lightning_distrain.averaging.round import Round, inputs_of
from lightning_distrain.errors import Interrupted
from lightning_distrain.local_sgd.anchors import keep_zeros

Headers = list[dict[str, Any]]
_SKETCHES = "the sketches of the changes"


class FragmentSync:
    def __init__(
        self,
        averager: Averager,
        label: str,
        header: dict[str, Any],
        names: list[str],
        templates: Mapping[str, Tensor],
        inputs: Inputs,
        measures_agreement: bool,
    ) -> None:
        """Prepare the exchange. ``names`` lists the parameters of all fragments, which the workers compare."""
        self._averager, self._label, self._names = averager, label, names
        self._templates, self._inputs = templates, inputs
        self._sketches: dict[str, Tensor] = {}
        """For each tensor, a sketch of the change, which compression does not distort, and two more numbers."""
        if measures_agreement and templates:
            changes = [offer.tensor for offer in inputs.offers.values()] or list(templates.values())
            own = sketches(changes, averager.comm.device)
            moves_zeros = 1 - keep_zeros(list(templates.values()), changes).to(own)
            self._sketches[_SKETCHES] = torch.column_stack([own, own.square().sum(1), moves_zeros])
        self._header = header | {"names": zlib.crc32("\0".join(names).encode())}
        self._underway: tuple[object, list[Round], Callable[[], Headers]] | None = None

    def start(self, checks_names: bool) -> None:
        """Start the exchange, unless some worker may still be reconfiguring, which would reorder the messages."""
        if self._averager.comm.job.is_settled:
            with suppress(Interrupted):
                self._start(checks_names)

    def wait(self) -> tuple[Headers, dict[str, Tensor], dict[str, tuple[float, bool]]]:
        """Finish the exchange, restarting it if need be. Return all headers, the mean changes and their measures."""

        def wait() -> tuple[list[Round], Headers]:
            if self._underway is None or self._underway[0] is not self._averager.link:
                self._start(checks_names=True)
            assert self._underway is not None
            _, transfers, headers = self._underway
            for transfer in transfers:
                transfer.wait(self._weights(headers()))
            return transfers, headers()

        comm = self._averager.comm.wide
        transfers, headers = comm.job.retry_on_reconfigure(lambda: comm.commit(wait, is_step=True))
        means, measured = (transfer.read(self._weights(headers)) for transfer in transfers)
        measures = self._measures(headers, measured[_SKETCHES]) if measured else {}
        comm.confirm()
        return headers, means, measures

    def _measures(self, headers: Headers, measured: Tensor) -> dict[str, tuple[float, bool]]:
        """Return each tensor's agreement, from how much shorter the mean sketch is, and whether it keeps its zeros."""
        weights: Counter[int] = Counter()
        for header in self._averager.comm.own_of(headers):
            weights[header["replica"]] += header["weight"]
        by_chance = sum((weight / weights.total()) ** 2 for weight in weights.values())
        table = torch.column_stack([measured[:, :-2].square().sum(1), measured[:, -2:]])
        rows = self._averager.comm.to_host(table).tolist()
        return {
            name: ((of_mean / own - by_chance) / (1 - by_chance) if own and by_chance < 1 else 1.0, not moves_zeros)
            for name, (of_mean, own, moves_zeros) in zip(self._templates, rows, strict=True)
        }

    def _weights(self, headers: Headers) -> list[float]:
        return [header["weight"] for header in self._averager.comm.own_of(headers)]

    def _start(self, checks_names: bool) -> None:
        comm = self._averager.comm.wide
        arrival = comm.start_all_gather(self._label, self._header)

        @cache
        def headers() -> Headers:
            received = arrival()
            if len({each["names"] for each in received}) > 1:
                raise_different_names(comm, set(self._names))
            return received

        if checks_names:
            headers()  # A backend can crash on buckets that do not correspond.
        link, own = self._averager.link, inputs_of(self._sketches, self._inputs.weight, 0)
        transfers = [Round(self._averager, self._templates, self._inputs), Round(Averager(link), self._sketches, own)]
        self._underway = link, transfers, headers
