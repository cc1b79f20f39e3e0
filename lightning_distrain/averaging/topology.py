"""Choose which workers exchange with each other under each ``sync_strategy``."""

from lightning_distrain.averaging.hierarchical import TieredLink
from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig, compressor_for, leaves_frequency, takes_local_steps


def connect(config: DistributedConfig, comm: Communicator) -> tuple[Link, Communicator | None]:
    """Return the job's link and, if local steps are possible, the subgroup that still averages its gradients."""
    compresses = compressor_for(config) is not None or config.auto_tune
    if config.sync_strategy == "hierarchical":
        subgroup = comm.split(comm.hosts(), within_hosts=True)
        link: Link = TieredLink(comm, subgroup, two_rounds=compresses)
    else:
        subgroup = comm.split(tuple((rank,) for rank in comm.ranks))
        through_owners = config.sync_strategy == "parameter_server"
        link = Link(comm, compresses or through_owners, through_owners)
    return link, subgroup if takes_local_steps(config) or leaves_frequency(config) else None
