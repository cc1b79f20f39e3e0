"""The sync policies, by the ``sync_strategy`` that selects each."""

from lightning_distrain.averaging.link import Link
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.config.local_steps import POLICY_READS
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.registry import ParameterRegistry
from lightning_distrain.local_sgd.asynchronous.local_sgd import ServedLocalSGD
from lightning_distrain.local_sgd.asynchronous.policy import AsyncLocalSGD
from lightning_distrain.local_sgd.local_sgd import LocalSGD
from lightning_distrain.local_sgd.policy import SyncPolicy
from lightning_distrain.local_sgd.streaming_diloco import StreamingDiLoCo

_POLICIES: dict[str, tuple[type[SyncPolicy], type[LocalSGD]]] = {}


def register_policy(name: str, policy: type[SyncPolicy], owner: type[LocalSGD] = LocalSGD) -> None:
    """Make ``sync_strategy=name`` take local steps under ``policy``. ``owner`` holds what its instances share."""
    _POLICIES[name] = policy, owner
    POLICY_READS[name] = policy.reads


def local_sgd_for(
    config: DistributedConfig, link: Link, subgroup: Communicator, reducer: Reducer, registry: ParameterRegistry
) -> LocalSGD:
    """Return the local steps of this config. A strategy that names no policy gets ``StreamingDiLoCo``."""
    policy, owner = _POLICIES.get(config.sync_strategy, (StreamingDiLoCo, LocalSGD))
    return owner(config, link, subgroup, reducer, registry, policy)


register_policy("asynchronous", AsyncLocalSGD, ServedLocalSGD)
