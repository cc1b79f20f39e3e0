from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_distrain.comm import wire

leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
trees = st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves, inner))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(trees)
def test_plain_data_comes_back(value):
    assert repr(wire.loads(wire.dumps(value))) == repr(value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[0, 0], np.s_[:0], np.s_[:, 1], np.s_[:1, 1]])
def test_tensors_come_back(dtype, cut):
    tensor = torch.arange(6).view(2, 3).to(dtype)[cut]
    torch.testing.assert_close(wire.loads(wire.dumps([b"odd", tensor]))[1], tensor, rtol=0, atol=0)


def test_paths_arrays_and_sparse_tensors_come_back():
    value = [Path("a b"), np.arange(4.0).reshape(2, 2), np.int32(3), torch.eye(2).to_sparse(), {1}]
    assert repr(wire.loads(wire.dumps(value))) == repr(value)


@pytest.mark.parametrize("value", [object(), print, np.array([None])])
def test_objects_are_refused(value):
    with pytest.raises(TypeError, match="not plain data"):
        wire.dumps(value)
