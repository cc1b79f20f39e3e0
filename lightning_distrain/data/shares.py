"""The parts that a loader's data is divided into, and who owns them.

A share belongs to the rank that a worker was started with. So a replacement gets the share of the worker that it
replaces, and the division stays the same however the workers change.
"""

from dataclasses import dataclass

from lightning_distrain.comm.communicator import Courier


@dataclass(frozen=True)
class Shares:
    count: int
    own: int | None
    """None for a worker that came after the data was divided among particular workers."""
    made_by: tuple[str, ...] | None = None
    """Those workers' ids, if the division goes by the ranks that they had then."""

    @classmethod
    def of_founders(cls, courier: Courier) -> "Shares":
        place = courier.layout.place(courier.job.founding)
        return cls(place.data_size, place.data_rank)

    @classmethod
    def of_present(cls, courier: Courier) -> "Shares":
        """Return one share for each worker that is there now, by its present rank."""
        job = courier.job
        if job.is_detached or job.slots in (None, list(range(job.founding.world_size))):
            return cls.of_founders(courier)
        return cls(len(ids := readers_of(courier)), ids.index(own_reader(courier)), tuple(ids))

    def owners(self, courier: Courier) -> list[str | None]:
        """Return each share's worker, or None where that is lost. Only for a job whose workers can change."""
        ids, sharers = readers_of(courier), courier.layout.batch_sharers
        if self.made_by is not None:
            return [each if each in ids else None for each in self.made_by]
        by_share = {slot // sharers: each for slot, each in zip((courier.job.slots or [])[::sharers], ids, strict=True)}
        return [by_share.get(share) for share in range(self.count)]


def readers_of(courier: Courier) -> list[str]:
    """Return the ids of the present workers. Of those that share their batches, only the first counts."""
    return (courier.job.members or [])[:: courier.layout.batch_sharers]


def own_reader(courier: Courier) -> str:
    """Return the one of ``readers_of`` that stands for this worker."""
    members = courier.job.members or []
    return readers_of(courier)[members.index(courier.job.worker_id) // courier.layout.batch_sharers]
