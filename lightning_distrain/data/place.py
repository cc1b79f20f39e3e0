"""Finds a share's saved place in an epoch, and saves and restores the loaders' parts of it."""

from typing import Any

from lightning_distrain.data import starts
from lightning_distrain.data.reader import Reader
from lightning_distrain.data.stream_comparison import IN_TURN


def streams_of(readers: list[Reader], is_loader_saved: bool) -> list[dict[str, Any] | None]:
    return [None if each.stream is None else each.stream.state(is_loader_saved) for each in readers]


def streams_at(readers: list[Reader], position: int) -> list[dict[str, Any] | None]:
    return [None if each.stream is None else each.stream.state_at(position) for each in readers]


def own_of(states: list[dict[str, Any]], readers: list[Reader]) -> dict[str, Any] | None:
    """Return the saved place of the readers' share, or None if the data was shared out in another way then.

    A share that had no worker gets a place from which it is read again up to the step that the others had reached.
    """
    first, reader, comm = states[0], readers[0], readers[0].comm
    sharers = comm.layout.batch_sharers
    _adopt_streams(readers, first)  # A stream's shares depend on how it is split.
    if (first.get("shares", len(states) // sharers), first["batch_sharers"]) != (reader.shares.count, sharers):
        before = [sum(report["sizes"] or ()) for report in first.get("reports", ())]
        has_same_steps = before == [None if each.shards is None else each.shards.items_per_step for each in readers]
        return for_any_share(first) if len(readers) > 1 and has_same_steps else None
    own = [each for rank, each in enumerate(states) if each.get("share", rank // sharers) == reader.shares.own]
    return own[comm.rank % len(own)] if own and reader.shares.own is not None else for_any_share(first)


def for_any_share(place: dict[str, Any]) -> dict[str, Any]:
    own = {"share": None, "taken": place["position"], "exhausted": False, "loader": None, "random_at_next": None}
    return place | own | {"streams": place.get("streams_at", place.get("streams", []))}


def orders_of(readers: list[Reader]) -> list[dict[str, Any] | None]:
    orders = (None if each.shards is None else each.shards.shared_order for each in readers)
    return [None if each is None else each.state() for each in orders]


def is_unopened(place: dict[str, Any]) -> bool:
    """Return whether the place was saved before the epoch's loaders were opened."""
    has_moved = place["position"] or place["items"] or place["exhausted"]
    return not has_moved and place.get("seed") is None and place["random_at_start"] is None


def is_shared_stream(place: dict[str, Any]) -> bool:
    """Return whether the place is in a stream that all workers read, so that it holds for any number of workers."""
    streams = place.get("streams", [])
    return len(streams) == 1 and streams[0] is not None and streams[0]["split"] == IN_TURN


def restore(readers: list[Reader], own: dict[str, Any], first: dict[str, Any], is_same_pass: bool) -> None:
    """Restore the readers' start notes, stream splits and sample orders from this worker's place and worker 0's."""
    for reader, report in zip(readers, first.get("reports", ()), strict=False):
        if first["shares"] == reader.shares.count:
            starts.keep_notes(reader, report["notes"])
    _adopt_streams(readers, own)
    for reader, order in zip(readers, first.get("orders") or (), strict=False):
        if reader.shards is not None and reader.shards.shared_order is not None and order is not None:
            reader.shards.shared_order.load(order)
            reader.shards.is_same_pass = is_same_pass


def _adopt_streams(readers: list[Reader], place: dict[str, Any]) -> None:
    for reader, stream in zip(readers, place.get("streams", ()), strict=False):
        if reader.stream is not None and stream is not None:
            reader.stream.adopt(stream)
