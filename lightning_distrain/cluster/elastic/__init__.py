"""Membership that changes: who is alive, who goes on, and who may join. In use only with ``min_workers``."""
