"""The parts of a place in an epoch that belong to the loaders: a stream's split, and a sampler's recorded order."""

from typing import Any

from lightning_distrain.training.data.reader import Reader
from lightning_distrain.training.data.stream_comparison import IN_TURN


def streams_of(readers: list[Reader], is_loader_saved: bool) -> list[dict[str, Any] | None]:
    return [None if each.stream is None else each.stream.state(is_loader_saved) for each in readers]


def streams_for_joiner(readers: list[Reader]) -> list[dict[str, Any] | None]:
    """A worker that joins starts its own stream, or goes on where the others are in the one that they share."""
    states = streams_of(readers, is_loader_saved=False)
    return [each and each | {"count": each["count"] if each["split"] == IN_TURN else 0} for each in states]


def orders_of(readers: list[Reader]) -> list[dict[str, Any] | None]:
    orders = (None if each.shards is None else each.shards.shared_order for each in readers)
    return [None if each is None else each.state() for each in orders]


def is_shared_stream(place: dict[str, Any]) -> bool:
    """Whether the place is in one stream that all workers read, so that it holds for any number of workers."""
    streams = place.get("streams", [])
    return len(streams) == 1 and streams[0] is not None and streams[0]["split"] == IN_TURN


def restore(readers: list[Reader], own: dict[str, Any], first: dict[str, Any], is_same_pass: bool) -> None:
    """Give the loaders what they had decided and drawn, from this worker's saved place and from worker 0's."""
    for reader, stream in zip(readers, own.get("streams", ()), strict=False):
        if reader.stream is not None and stream is not None:
            reader.stream.adopt(stream)
    for reader, order in zip(readers, first.get("orders") or (), strict=False):
        if reader.shards is not None and reader.shards.shared_order is not None and order is not None:
            reader.shards.shared_order.load(order)
            reader.shards.is_same_pass = is_same_pass
