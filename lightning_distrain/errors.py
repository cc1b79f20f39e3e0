"""Errors whose message is meant for the user."""


class DistrainError(Exception):
    """A failure that its message explains without a traceback.

    ``on_all_workers`` means that every worker raises this same error, so only one worker per host need print it.
    """

    def __init__(self, message: str, *, on_all_workers: bool = False) -> None:
        super().__init__(message)
        self.on_all_workers = on_all_workers


class ConfigurationError(DistrainError, ValueError):
    """A setting, or a pair of settings, cannot work."""


class CommunicationError(DistrainError, RuntimeError):
    """A collective failed, missed its deadline, or was not the same call on every worker."""


class ReplicaError(DistrainError, RuntimeError):
    """The workers' models, batches or gradients do not match."""


class CheckpointError(DistrainError, RuntimeError):
    """A checkpoint cannot be written or resumed from."""


class Interrupted(CommunicationError):
    """A collective has failed in a job that can survive the failure. The package handles this error itself."""


class Reconfigured(BaseException):
    """The workers have new ranks, so their joint operation must restart. ``except Exception`` does not catch it."""
