"""Connects the parts, and fixes the order of a step."""
