"""Seeds, and the random numbers of each worker."""
