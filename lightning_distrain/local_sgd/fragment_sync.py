"""One fragment's exchange, which may overlap the next steps, and is repeated if workers are lost meanwhile."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.buckets import Inputs
from lightning_distrain.averaging.consistency import raise_different_names
from lightning_distrain.averaging.round import Round
from lightning_distrain.errors import Interrupted

Headers = list[dict[str, Any]]


class FragmentSync:
    def __init__(
        self,
        averager: Averager,
        label: str,
        header: dict[str, Any],
        names: list[str],
        templates: Mapping[str, Tensor],
        inputs: Inputs,
    ) -> None:
        """Prepare the exchange. ``names`` lists the parameters of all fragments, which the workers compare."""
        self._averager, self._label, self._names, self._templates, self._inputs = (
            averager,
            label,
            names,
            templates,
            inputs,
        )
        self._header = header | {"names": zlib.crc32("\0".join(names).encode())}
        self._underway: tuple[object, Round, Callable[[], Headers]] | None = None

    def start(self, checks_names: bool) -> None:
        """Start the exchange, unless some worker may still be reconfiguring, which would reorder the messages."""
        if self._averager.comm.job.is_settled:
            with suppress(Interrupted):
                self._start(checks_names)

    def wait(self) -> tuple[Headers, dict[str, Tensor]]:
        """Finish the exchange, restarting it if need be, and return every worker's header and the mean changes."""

        def wait() -> tuple[Round, Headers]:
            if self._underway is None or self._underway[0] is not self._averager.link:
                self._start(checks_names=True)
            assert self._underway is not None
            _, transfer, headers = self._underway
            transfer.wait(self._weights(headers()))
            return transfer, headers()

        transfer, headers = self._averager.comm.wide.run_atomic(wait)
        return headers, transfer.read(self._weights(headers))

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
        self._underway = self._averager.link, Round(self._averager, self._templates, self._inputs), headers
