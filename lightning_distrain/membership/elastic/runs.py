"""What the training runs of one script share, as they use the same elastic job in turn."""

from dataclasses import dataclass


@dataclass
class Runs:
    folder: str | None = None
    """The folder to resume from. Only a worker that founded the job has one."""
    is_folder_taken: bool = False
    latest: int = 0
    """The ``id`` of the recovery manager that trained last."""

    @property
    def resume_folder(self) -> str | None:
        """The folder to resume from, until a run has taken it."""
        return None if self.is_folder_taken else self.folder

    def take_resume_folder(self) -> str | None:
        folder, self.is_folder_taken = self.resume_folder, True
        return folder
