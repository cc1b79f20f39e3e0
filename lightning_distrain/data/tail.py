"""Chooses how an epoch's short last step is dealt, by what the model and the settings can take."""

from torch.nn import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_distrain.config import compressor_for, takes_local_steps
from lightning_distrain.data.dealing import Tail
from lightning_distrain.data.training_data import TrainingData


def choose_tail(data: TrainingData, epoch: object, reads_ahead: bool) -> Tail:
    config, layers = data.config, [each for module in data.model.modules for each in module.modules()]
    # SyncBatchNorm takes a single sample, but would count a stand-in's.
    if reads_ahead or any(isinstance(each, SyncBatchNorm) for each in layers):
        return Tail.EVEN
    if any(isinstance(each, _BatchNorm) for each in layers):
        return Tail.PAIRS_ALWAYS
    # Other code may fail on a single sample too, so pairs are dealt wherever that leaves the result as it is.
    is_exact = compressor_for(config) is None and not takes_local_steps(config) and not config.auto_tune
    takes_stand_ins = all(each is epoch for each in data.epochs)
    return Tail.PAIRS if is_exact and takes_stand_ins and data.random.is_independent else Tail.EVEN
