"""Keeps notes in the store that each worker serves."""

import json
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from lightning_distrain.membership import routes
from lightning_distrain.membership.elastic import process_groups
from lightning_distrain.membership.elastic.heartbeat import store_of
from lightning_distrain.membership.elastic.quorum_manager import QuorumManager
from lightning_distrain.membership.elastic.view import Member
from lightning_distrain.membership.notes import Notes


class StoredNotes(Notes):
    def __init__(self, quorum: QuorumManager, timeout: float) -> None:
        self._quorum, self._timeout = quorum, timeout

    def post(self, key: str, value: object) -> None:
        self.keep(key, value)
        self._quorum.post(_stored_as(key), json.dumps(value))

    def keep(self, key: str, value: object) -> None:
        self._quorum.store.set(_stored_as(key), json.dumps(value))

    def read(self, key: str) -> Any:
        store = self._quorum.store
        return json.loads(store.get(_stored_as(key))) if store.check([_stored_as(key)]) else None

    def fetch(self, key: str) -> Any:
        """Wait until a member of the job has this note, and return it. A joiner calls it before it is admitted."""
        return json.loads(self.fetch_entry(_stored_as(key)))

    def fetch_entry(self, key: str) -> str:
        while True:
            if (monitor := self._quorum.first_monitor()) is not None:
                with suppress(RuntimeError):
                    text = process_groups.abandonable(
                        partial(self._read, monitor.member, key), self._timeout, monitor.is_doubtful
                    )
                    if text is not None:
                        return text
            time.sleep(0.02)

    def _read(self, member: Member, key: str) -> str | None:
        routes.current().line(member.address, member.port, 5).connection.close()  # torch would log a failure.
        store = store_of(member, timedelta(seconds=self._timeout))
        return store.get(key).decode() if store.check([key]) else None


def _stored_as(key: str) -> str:
    return f"note/{key}"
