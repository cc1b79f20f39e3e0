"""One fragment's exchange, which may travel behind the next steps, and is sent again if workers are lost meanwhile."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor

from lightning_distrain.averaging.averager import AllReduce
from lightning_distrain.averaging.buckets import Inputs
from lightning_distrain.averaging.consistency import raise_different_names
from lightning_distrain.averaging.round import Round
from lightning_distrain.errors import Interrupted

Headers = list[dict[str, Any]]


class Voyage:
    def __init__(
        self,
        sync: AllReduce,
        label: str,
        header: dict[str, Any],
        names: list[str],
        likes: Mapping[str, Tensor],
        inputs: Inputs,
    ) -> None:
        """``names`` are those of all fragments."""
        self._sync, self._label, self._names, self._likes, self._inputs = sync, label, names, likes, inputs
        self._header = header | {"names": zlib.crc32("\0".join(names).encode())}
        self._underway: tuple[object, Round, Callable[[], Headers]] | None = None

    def depart(self, checks_names: bool) -> None:
        """Not while some workers may have yet to take up new groups: the messages would come in different orders."""
        if self._sync.courier.job.is_settled:
            with suppress(Interrupted):
                self._start(checks_names)

    def arrive(self) -> tuple[Headers, dict[str, Tensor]]:
        """Every worker's header, and the means."""

        def wait() -> tuple[Round, Headers]:
            if self._underway is None or self._underway[0] is not self._sync.link:
                self._start(checks_names=True)
            assert self._underway is not None
            _, transfer, headers = self._underway
            transfer.wait(self._weights(headers()))
            return transfer, headers()

        transfer, headers = self._sync.courier.wide.transact(wait)
        return headers, transfer.read(self._weights(headers))

    def _weights(self, headers: Headers) -> list[float]:
        return [header["weight"] for header in self._sync.courier.own_of(headers)]

    def _start(self, checks_names: bool) -> None:
        courier = self._sync.courier.wide
        arrival = courier.start_sharing(self._label, self._header)

        @cache
        def headers() -> Headers:
            received = arrival()
            if len({each["names"] for each in received}) > 1:
                raise_different_names(courier, set(self._names))
            return received

        if checks_names:
            headers()  # A backend can crash on buckets that do not correspond.
        self._underway = self._sync.link, Round(self._sync, self._likes, self._inputs), headers
