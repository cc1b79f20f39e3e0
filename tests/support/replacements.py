"""Reads what the workers of a job with replacements have ended with."""

from mortal import reports


def all_weights(folder, count):
    found = reports(folder)
    assert [report["rank"] for report in found] == list(range(count))
    return [report["weights"] for report in found]
