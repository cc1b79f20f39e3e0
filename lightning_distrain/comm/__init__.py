"""All communication: collectives with deadlines, and the count of their bytes and time."""
