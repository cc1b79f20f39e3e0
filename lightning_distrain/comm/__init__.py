"""Communication between workers: collectives with timeouts, and counters of their bytes and time."""
