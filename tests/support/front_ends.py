"""Runs a test in each front end."""

import pytest
import torch
from torch.utils.data import DataLoader
from toy import FRONT_ENDS, data

each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)


def loader(size=24, batch_size=2, dtype=torch.float64, **options):
    return DataLoader(data(size, dtype), batch_size, **options)
