"""Tells those outside an elastic job how it stands: the launchers, ``distrain status`` and the user's log."""

from collections.abc import Callable

import torch.distributed as dist

from lightning_distrain.log import log
from lightning_distrain.membership.elastic.news import describe_change
from lightning_distrain.membership.elastic.publisher import Publisher
from lightning_distrain.membership.elastic.rendezvous_server import Note
from lightning_distrain.membership.elastic.view import Member, View
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.status import Status, Whereabouts


def roster(view: View) -> list[Whereabouts]:
    return [Whereabouts(each.host, each.host_name, each.address, each.device) for each in view.members]


class Announcer:
    def __init__(self, me: Member, founding: Placement, note: Note, status: Status) -> None:
        """``note`` is the one that this worker found or made when it arrived."""
        self._me, self._founding, self._note, self._status = me, founding, note, status
        self._publisher: Publisher | None = None

    def start(self, store: dist.Store, is_supervised: bool, progress: Callable[[], float]) -> None:
        """Start to publish, and to answer at this worker's ``store``. ``progress()`` returns the steps taken so far."""
        if not self._founding.is_alone:
            self._publisher = Publisher(self._me, self._founding.port, is_supervised, progress)
            self._status.serve(store)

    def new_view(self, view: View, before: View | None, cause: str, is_ending: bool) -> None:
        """Publish the view. If training goes on with other workers than ``before``, say so, with the ``cause``."""
        self._publish(self._note.following(view, is_ending=is_ending or self._note.is_ending))
        if before is None or is_ending or view.ids == before.ids:
            return
        self._status.note_event(news := describe_change(before, view, cause))
        size, of_all = len(view.members), "" if self._founding.most_hosts else f" of {self._founding.world_size}"
        if view.ids[0] == self._me.id:
            log.warning(f"{news}. Going on with {size}{of_all} worker{'s' * (size > 1 or bool(of_all))}.")

    def end(self) -> None:
        """Tell the launchers that the workers are about to end, so that they are not replaced."""
        self._publish(self._note._replace(is_ending=True))

    def stop(self) -> None:
        """Deliver the last note, and publish no more."""
        if self._publisher is not None:
            self._publisher.stop()

    def _publish(self, note: Note) -> None:
        self._note = note
        if self._publisher is not None:
            self._publisher.announce(note)
