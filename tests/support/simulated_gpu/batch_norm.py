"""The operators of ``nn.SyncBatchNorm``, which torch has only for GPUs. Dimension 1 holds the channels."""

import torch


def _all_but_channels(tensor):
    return [0, *range(2, tensor.dim())]


def _per_channel(values, like):
    return values.view(-1, *[1] * (like.dim() - 2))


def _widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _centred(inputs, mean):
    return inputs - _per_channel(mean, inputs)


def stats(inputs, eps):
    """Return this worker's mean and inverse standard deviation."""
    variance, mean = torch.var_mean(_widened(inputs), _all_but_channels(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    """Combine the workers' statistics, a row from each, and update the running ones."""
    counts = counts.to(means.dtype).view(-1, 1)
    total = counts.sum()
    mean = (counts * means).sum(0) / total
    squares = (counts * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def elemt(inputs, weight, bias, mean, invstd, eps):
    """Normalise, scale and shift."""
    outputs = _centred(inputs, mean) * _per_channel(invstd if weight is None else invstd * weight, inputs)
    return (outputs if bias is None else outputs + _per_channel(bias, inputs)).to(inputs.dtype)


def backward_reduce(grad, inputs, mean, invstd, weight, for_inputs, for_weight, for_bias):
    """Return the two sums that the workers add up, and this worker's gradients of the weight and the bias."""
    dimensions, dtype = _all_but_channels(inputs), mean.dtype if weight is None else weight.dtype
    sum_dy, sum_dy_xmu = _widened(grad).sum(dimensions), (grad * _centred(inputs, mean)).sum(dimensions)
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype)


def backward_elemt(grad, inputs, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    """Return the gradient of the inputs."""
    total = counts.sum()
    along_inputs = _centred(inputs, mean) * _per_channel(invstd**2 * sum_dy_xmu / total, inputs)
    scale = _per_channel(invstd if weight is None else invstd * weight, inputs)
    return ((_centred(grad, sum_dy / total) - along_inputs) * scale).to(inputs.dtype)


KERNELS = {
    f"batch_norm_{each.__name__}": each
    for each in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt)
}
