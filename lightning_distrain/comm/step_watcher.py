"""The link between the user's collectives and the training step that they are called in."""

from torch import Tensor


class StepWatcher:
    """What a collective needs to know of the current step, and what it tells it. This base is for outside training."""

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
        """Whether this is a stand-in's count, which must go into a sum as zero."""
        return False

    def note_sum(self, own: Tensor, total: Tensor, workers: int) -> None:
        """A few numbers have been summed over the workers."""

    def note_joint_loss(self) -> None:
        """Rows have been gathered with their gradients."""
