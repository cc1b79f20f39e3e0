"""Starts a host's workers, and replaces those that die."""
