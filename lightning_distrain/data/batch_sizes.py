"""Finds out whether a saved place that counts batches still means the same samples."""

from typing import Any

from lightning_distrain.data import starts
from lightning_distrain.data.loader import batch_size_of_loader, is_stateful, length_of
from lightning_distrain.data.reader import Reader
from lightning_distrain.errors import CheckpointError


def of(readers: list[Reader]) -> list[int | None]:
    """Return how far a step moves in each loader: by all workers' samples if we deal them out, else by its batch."""
    return [batch_size_of_loader(each.loader) if each.sizes is None else sum(each.sizes) for each in readers]


def change_since(own: dict[str, Any], first: dict[str, Any], readers: list[Reader]) -> tuple[int, int] | None:
    """Return the saved and the present size of a loader whose place they change, given ours and worker 0's place."""
    if not own["position"] or (len(readers) == 1 and _goes_on_by_sample(own, readers[0])):
        return None
    for index, (reader, saved, now) in enumerate(zip(readers, own.get("batch_sizes", ()), of(readers), strict=False)):
        if own.get("share", 0) is None and reader.is_split_by_user:  # The place is another worker's.
            reports = first.get("reports", ())
            note = starts.saved_start(reader, reports[index]) if index < len(reports) else None
            saved = note and note["batch_size"]
        if saved is not None and now is not None and saved != now:
            return saved, now
    return None


def refusal(change: tuple[int, int]) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is from inside an epoch, and its place in this data is a number of batches of {change[0]} "
        f"samples. With {change[1]}, samples would be left out or repeated. Resume with the saved batch size, and "
        "change it at a checkpoint from an epoch's end. Or load only the weights."
    )


def _goes_on_by_sample(own: dict[str, Any], reader: Reader) -> bool:
    if reader.stream is None:
        return False
    # With a length, the count of steps would still end the epoch at the wrong sample.
    restores_itself = own["loader"] is not None and is_stateful(getattr(reader.loader, "dataset", None))
    return reader.stream.deals_samples or (restores_itself and length_of(reader.loader) is None)
