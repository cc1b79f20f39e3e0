"""Converts the batches that a saved place owes into samples, for a resume that divides the data in another way."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lightning_distrain.data.dealing import Tail, places
from lightning_distrain.data.ledger import Item
from lightning_distrain.data.place import for_any_share
from lightning_distrain.data.stream_origin import Origin


def items_of(place: dict[str, Any]) -> list[Item]:
    """Return the batches before the place whose gradients the checkpoint lacks."""
    if not (ledger := place.get("catch_up")):
        return []
    lists = ledger["owed"], ledger["unapplied"], *ledger["unshared"].values()
    return [Item(*each) for items in lists for each in items]


def holds_none(place: dict[str, Any]) -> bool:
    """Return whether the place has a ledger by which no batch since the last exchange is in the saved gradients."""
    return bool(place.get("catch_up")) and not any(place["catch_up"].get("held", ()))


def with_window(place: dict[str, Any], drop_window: Callable[[int], bool]) -> dict[str, Any]:
    """Return a place that also owes the batches whose gradients were saved, if ``drop_window`` drops those."""
    held = [Item(*each) for items in (place.get("catch_up") or {}).get("held", ()) for each in items]
    if not held or not drop_window(min(item.position for item in held + items_of(place))):
        return place
    return place | {"catch_up": place["catch_up"] | {"owed": place["catch_up"]["owed"] + held, "held": []}}


def in_order(place: dict[str, Any], length: int) -> tuple[int, list[int]]:
    """Return the ``offset`` and ``owed`` with which a sampler of ``length`` items goes on from the place."""
    if not items_of(place):
        return place["items"], place["owed"]
    end = place["items"] + len(place["owed"])
    by_step = _by_step(place, tuple(place["reports"][0]["sizes"]), end, length)
    owed = set(place["owed"]).union(*by_step.values())
    return min(end, length) - len(owed), sorted(owed)


def in_stream(place: dict[str, Any]) -> dict[str, Any]:
    """Return a place in a shared stream that has the owed units first, and is before the steps that are all owed."""
    place = for_any_share(place)
    [stream], position, sizes = place["streams"], place["position"], tuple(place["reports"][0]["sizes"])
    sizes = sizes if stream["by_sample"] else (1,) * len(sizes)
    used = min(stream["count"], stream.get("length") or stream["count"])
    by_step, start = _by_step(place, sizes, stream["count"], used), stream["count"] - sum(sizes)
    while position - 1 in by_step and len(by_step[position - 1]) == min(sum(sizes), used - start):
        position, start = position - 1, start - sum(sizes)
    origin = Origin.of(stream).moved(position, used, set().union(*by_step.values()))
    streams = [stream | origin.state(sum(sizes)) | {"count": origin.used}]
    return place | {"position": position, "taken": position, "streams": streams, "streams_at": streams}


def _by_step(place: dict[str, Any], sizes: tuple[int, ...], end: int, length: int) -> dict[int, set[int]]:
    """Return the numbers of each step's owed samples. ``end`` is the number that full steps would have reached."""
    owed: dict[int, set[int]] = defaultdict(set)
    tail = Tail[place["tail"] or "EVEN"]
    for item in items_of(place):
        start = end - (place["position"] - item.position) * sum(sizes)
        own = places(max(0, min(sum(sizes), length - start)), sizes, item.share, tail)
        owed[item.position].update(start + each for each in own[item.part :: item.parts])
    return owed
