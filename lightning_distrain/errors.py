"""Errors whose message is meant for the user."""


class DistrainError(Exception):
    """A failure that its message explains without a traceback.

    ``on_all_workers`` says that every worker raises this same error, so one worker per host may print it.
    """

    def __init__(self, message: str, *, on_all_workers: bool = False) -> None:
        super().__init__(message)
        self.on_all_workers = on_all_workers


class ConfigurationError(DistrainError, ValueError):
    """A setting, or a pair of settings, cannot work."""


class CommunicationError(DistrainError, RuntimeError):
    """A collective failed, missed its deadline, or was not the same call on every worker."""


class ReplicaError(DistrainError, RuntimeError):
    """The workers' models or gradients do not correspond."""


class CheckpointError(DistrainError, RuntimeError):
    """A checkpoint cannot be written or resumed from."""


class Interrupted(CommunicationError):
    """A collective has failed in a job that can go on. It stays inside the package."""


class Reconfigured(BaseException):
    """The workers have new ranks, and what they were doing together starts again. No handler of the user's takes it."""
