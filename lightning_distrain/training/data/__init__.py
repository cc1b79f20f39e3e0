"""Reads a worker's share of the data, and checks that the workers have the same data to share."""
