"""Membership that changes while the job runs, as with ``min_workers``."""
