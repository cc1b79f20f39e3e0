"""Walks an operator's arguments, several times faster than torch's pytrees."""

from torch import Tensor


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def map_nested(function, value):
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, each) for each in value)
    return function(value)
