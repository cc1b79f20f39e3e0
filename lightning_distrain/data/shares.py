"""The parts that a loader's data is divided into, and who owns them.

A share belongs to the rank that a worker was started with. So a replacement gets the share of the worker that it
replaces, and the division stays the same however the workers change.
"""

from dataclasses import dataclass

from lightning_distrain.comm.communicator import Communicator


@dataclass(frozen=True)
class Shares:
    count: int
    own: int | None
    """This worker's share, or None if it joined after the data was divided among the workers in ``made_by``."""
    made_by: tuple[str, ...] | None = None
    """The ids of the workers that the data was divided among, if it was divided by their ranks at that time."""

    @classmethod
    def of_founders(cls, comm: Communicator) -> "Shares":
        place = comm.layout.place(comm.job.founding)
        return cls(place.data_size, None if comm.job.founding.further_slot else place.data_rank)

    @classmethod
    def of_present(cls, comm: Communicator) -> "Shares":
        """Return one share for each worker that is there now, by its present rank."""
        job = comm.job
        if job.is_detached or job.slots in (None, list(range(job.founding.world_size))):
            return cls.of_founders(comm)
        return cls(len(ids := reader_ids(comm)), ids.index(own_reader_id(comm)), tuple(ids))

    def owners(self, comm: Communicator) -> list[str | None]:
        """Return the id of each share's owner, or None where the owner is lost. The job must be elastic."""
        ids, sharers = reader_ids(comm), comm.layout.batch_sharers
        if self.made_by is not None:
            return [each if each in ids else None for each in self.made_by]
        by_share = {slot // sharers: each for slot, each in zip((comm.job.slots or [])[::sharers], ids, strict=True)}
        return [by_share.get(share) for share in range(self.count)]


def reader_ids(comm: Communicator) -> list[str]:
    """Return the ids of the present workers. Of those that share their batches, only the first counts."""
    return (comm.job.members or [])[:: comm.layout.batch_sharers]


def own_reader_id(comm: Communicator) -> str:
    """Return the id in ``reader_ids`` that stands for this worker."""
    members = comm.job.members or []
    return reader_ids(comm)[members.index(comm.job.worker_id) // comm.layout.batch_sharers]
