"""Metrics, the profile, and the cost model by which ``auto_tune`` chooses a setting."""
