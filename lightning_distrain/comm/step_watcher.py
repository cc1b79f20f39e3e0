"""The link between the user's collectives and the training step that they are called in."""

from torch import Tensor


class StepWatcher:
    """Tells collectives about the current step, and records what they do. This base class is used outside training."""

    @property
    def is_before_loss(self) -> bool:
        """Whether a training batch has been drawn, and its backward pass is still to come."""
        return False

    @property
    def abstains(self) -> bool:
        """Whether this worker's batch is a stand-in, of which nothing may reach another worker's loss."""
        return False

    @property
    def share(self) -> float:
        """The weight of this worker's gradient in the average."""
        return 1.0

    def leaves_out(self, tensor: Tensor) -> bool:
        """Return whether ``tensor`` is a count from a stand-in batch, which must enter a sum as zero."""
        return False

    def note_sum(self, own: Tensor, total: Tensor, workers: int) -> None:
        """Record that a few numbers, ``own`` on this worker, were summed over the workers to ``total``."""

    def note_joint_loss(self) -> None:
        """Record that tensors were gathered with gradients, so the loss may depend on other workers' batches."""
