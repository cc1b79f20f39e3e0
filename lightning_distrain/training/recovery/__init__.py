"""The training side of ``min_workers``: going on after a loss, stopping in good order, and taking in a worker."""
