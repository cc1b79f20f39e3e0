"""Splits one module over a group of workers with torch's own tools, and puts its state together again."""
