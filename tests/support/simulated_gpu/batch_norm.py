"""The kernels of shared BatchNorm, which torch has for CUDA only."""

import torch

_PLACES = (0, 2, 3)


def _per_channel(*vectors):
    assert all(each.dtype == torch.float32 for each in vectors)
    return (each.view(-1, 1, 1) for each in vectors)


def _stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _PLACES, correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(_x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    assert counts.dtype == running_mean.dtype
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverse_stds**-2 - eps + (means - mean).square()) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _elemt(x, weight, bias, mean, inverse_std, _eps):
    weight, bias, mean, inverse_std = _per_channel(weight, bias, mean, inverse_std)
    return ((x - mean) * inverse_std * weight + bias).to(x.dtype)


def _backward_reduce(gradient, x, mean, inverse_std, _weight, *_wanted):
    assert gradient.dtype == x.dtype
    plain = gradient.float().sum(_PLACES)
    centred = (gradient * (x - next(_per_channel(mean)))).sum(_PLACES)
    return plain, centred, centred * inverse_std, plain.clone()


def _backward_elemt(gradient, x, *more):
    *vectors, counts = more
    assert counts.dtype == torch.int32
    mean, inverse_std, weight, plain, centred = _per_channel(*vectors)
    explained = (plain + (x - mean) * inverse_std.square() * centred) / counts.sum()
    return ((gradient - explained) * inverse_std * weight).to(x.dtype)


KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _elemt,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elemt,
}
