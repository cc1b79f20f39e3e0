"""Asynchronous local steps, through a parameter server of which each worker holds a shard."""
