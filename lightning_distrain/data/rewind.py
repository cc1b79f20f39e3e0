"""Goes back to the first step that a saved place owes, for a resume of data that cannot be dealt out by sample.

That is data that the user has split, a stream in shards, or several loaders. The steps from there on are read again,
and the batches among them that have been trained on get weight 0.
"""

from typing import Any

from lightning_distrain.data import owed, starts
from lightning_distrain.data import place as places
from lightning_distrain.data.loader import batch_size_of_loader, is_stateful
from lightning_distrain.data.other_shares import OtherShares
from lightning_distrain.data.reader import Reader
from lightning_distrain.errors import CheckpointError

Trained = set[tuple[int, int]]
"""The share and the position of each batch that is yet to be read, but must not count again."""

_OTHER_SIZES = (
    "With these batch sizes, they cannot be told from those that have. Resume with the number of workers and the batch "
    "sizes that it was saved with. You can change them at a later checkpoint."
)
_OTHER_START = (
    "To find them, the loader must be read again from the epoch's start, but it now begins with another batch. "
    "Resume with the same data, or from an earlier checkpoint, which was saved between two steps."
)


def saved_trained(place: dict[str, Any]) -> Trained:
    return {(share, position) for share, position in place.get("trained", ())}


def first_owed(place: dict[str, Any]) -> int:
    """Return the first step of which the place owes a batch, or its own step if it owes none."""
    return min((item.position for item in owed.items_of(place)), default=int(place["position"]))


def trained_since(place: dict[str, Any], first_step: int) -> Trained:
    """Return the batches from ``first_step`` on that the place does not owe."""
    drawn = {(share, position) for share in range(place["shares"]) for position in range(first_step, place["position"])}
    return (drawn - {(item.share, item.position) for item in owed.items_of(place)}) | saved_trained(place)


def to_step(place: dict[str, Any], step: int, readers: list[Reader], number: int) -> dict[str, Any]:
    """Return a place from which the readers' share goes on at an earlier step of pass ``number``."""
    reader, seed = readers[0], place["seed"]
    note = starts.saved_start(reader, place["reports"][0])
    if len(readers) == 1 and reader.is_split_by_user and note is not None and note["number"] == number:
        seed = starts.begin_as(reader, note)  # The place may be another worker's.
    earlier = {"position": step, "shares": reader.shares.count, "streams_at": places.streams_at(readers, step)}
    return places.for_any_share(place | earlier | {"seed": seed})


def has_same_steps(place: dict[str, Any], readers: list[Reader]) -> bool:
    """Return whether we deal out every loader's samples, as many in a step as when the place was saved."""
    saved = [sum(report["sizes"] or ()) for report in place.get("reports", ())]
    return saved == [None if each.sizes is None else sum(each.sizes) for each in readers]


def check(place: dict[str, Any], readers: list[Reader], others: list[OtherShares], has_whole_steps: bool) -> None:
    """Raise unless reading again gives the batches that the place owes. Every worker must call it.

    With ``has_whole_steps``, each step is owed by all shares or by none, so its samples may be divided in another way.
    """
    own = None
    for reader, other, report in zip(readers, others, place["reports"], strict=False):
        note = starts.saved_start(reader, report)
        if not _has_same_sizes(reader, report["sizes"], note, has_whole_steps):
            own = _OTHER_SIZES
        elif reader.is_split_by_user and is_stateful(reader.loader) and other.begins_otherwise(note):
            own = own or _OTHER_START
    if cause := next(filter(None, readers[0].comm.all_gather_object("the search for owed batches", own)), None):
        raise CheckpointError(
            f"The checkpoint is from the middle of a step, and owes batches that have not been trained on. {cause}",
            on_all_workers=True,
        )


def _has_same_sizes(
    reader: Reader, saved: list[int] | None, note: dict[str, Any] | None, has_whole_steps: bool
) -> bool:
    if reader.sizes is not None and saved is not None:
        return sum(saved) == sum(reader.sizes) if has_whole_steps else tuple(saved) == reader.sizes
    return note is None or note["batch_size"] == batch_size_of_loader(reader.loader)
