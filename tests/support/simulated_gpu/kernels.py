"""The CPU's kernels in place of CUDA's, with CUDA's rules on what may be mixed."""

import torch
from torch import Tensor

from tests.support.simulated_gpu import batch_norm, counts

aten, CUDA, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
_MIXING = {"copy_", "_foreach_copy_", "index", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
_ALLOCATING = {"empty", "empty_strided"}
_FREE = {*_ALLOCATING, "resize_", "record_stream"}


def on_host(tensor):
    """Return the same memory as a CPU tensor."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def _on_device(tensor):
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CUDA, own.nbytes())
    storage.host = own
    layout = {
        "nbytes": own.nbytes(),
        "data_ptr": own.data_ptr(),
        "size": tensor.shape,
        "stride": tensor.stride(),
        "dtype": tensor.dtype,
        "device": CUDA,
        "storage_offset": tensor.storage_offset(),
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def nested_map(function, x):
    if type(x) in (list, tuple):
        return type(x)(nested_map(function, each) for each in x)
    return function(x)


def _check(op, args, kwargs, strangers):
    """`strangers` are the CPU tensors among the arguments. CUDA reads those that are scalars."""
    written = [*args[:1], kwargs.get("out")] if op._schema.is_mutable else []
    scalars_are_read = op._opname not in ("cat", "stack")
    if op._opname not in _MIXING and any(
        x.dim() or not scalars_are_read or any(x is each for each in written) for x in strangers
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if op._opname in ("_fused_adam_", "_fused_adamw_"):
        for tensors in zip(*args[:4], strict=True):
            if len({(t.dtype, t.squeeze().stride()) for t in tensors}) > 1:
                raise RuntimeError("params, grads and moments must have one dtype and layout")


def _count(name, args, strangers):
    if name not in _FREE:
        counts.calls[name] += 1
    if name == "copy_" and strangers:
        non_blocking = args[2:] and args[2]
        if not non_blocking and args[0].numel():
            counts.note_wait("a copy to the device" if args[0].is_cuda else "a copy to the host")
    elif name in _WAITING or (
        name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
    ):
        counts.note_wait(name)


def _kernel(op, compute):
    name, writes = op._opname, op._schema.is_mutable
    # In `x % 1`, a number reaches the overload for tensors.
    compute = compute or (op.overloadpacket if name in ("remainder", "fmod") else op)

    def run(*args, **kwargs):
        pairs, strangers = {}, []

        def down(x):
            if isinstance(x, Tensor) and x.is_cuda:
                alias = on_host(x)
                pairs[id(alias)] = alias, x
                return alias
            if isinstance(x, Tensor):
                strangers.append(x)
            return CPU if isinstance(x, torch.device) else x

        def up(x):
            if not isinstance(x, Tensor):
                return x
            return pairs[id(x)][1] if id(x) in pairs else _on_device(x)

        lowered, named = nested_map(down, args), {k: nested_map(down, v) for k, v in kwargs.items()}
        _check(op, args, kwargs, strangers)
        _count(name, args, strangers)
        result = compute(*lowered, **named)
        if name in _ALLOCATING and result.is_floating_point():
            result.untyped_storage().fill_(255)  # NaN, so that reading it shows.
        for alias, x in pairs.values() if writes else ():
            layout = alias.shape, alias.stride()
            if (alias.data_ptr(), *layout) != (x.data_ptr(), x.shape, x.stride()):  # Resized.
                x.set_(_on_device(alias).untyped_storage(), alias.storage_offset(), *layout)
        return args[0] if name == "copy_" else nested_map(up, result)

    return run


def _cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    assert all(t is None or t.dtype == torch.float32 for t in (weight, bias, mean, variance))
    x = x.contiguous(memory_format=torch._prims_common.suggest_memory_format(x))
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, torch.empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x, gradient, weight, mean, variance, saved, inverse_std, eps, _):
    return aten.native_batch_norm_backward(
        gradient, x, weight, mean, variance, saved, inverse_std, True, eps, [True] * 3
    )


def _in_fp32(op):
    """Convolve as tensor cores do, which is also far faster than a CPU's half arithmetic."""

    def compute(*args):
        dtypes = {a.dtype for a in args[:3] if a is not None}
        if len(dtypes) > 1:
            raise RuntimeError(f"Input type and weight type should be the same: {dtypes}")
        (dtype,) = dtypes
        wide = torch.promote_types(dtype, torch.float32)
        result = op(*(a.to(wide) if isinstance(a, Tensor) else a for a in args))
        return nested_map(lambda x: None if x is None else x.to(dtype), result)

    return compute


def install():
    """Return the library of kernels, which the caller must keep alive."""
    library = torch.library.Library("aten", "IMPL")
    special = {
        "convolution": _in_fp32(aten.convolution.default),
        "convolution_backward": _in_fp32(aten.convolution_backward.default),
        "cudnn_batch_norm": _cudnn_batch_norm,
        "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
        "cudnn_grid_sampler": lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
        "_fused_sdp_choice": lambda *_, **__: 0,
        "record_stream": lambda *_: None,
        "copy_": None,
        **batch_norm.KERNELS,
    }
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, short = qualified.partition("::")
        name, _, overload = short.partition(".")
        if space != "aten" or name in ("set_", "is_set_to"):
            continue
        if short in special or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            op = getattr(getattr(aten, name), overload or "default")
            if not op.is_view:
                library.impl(op, _kernel(op, special.get(short)), "CUDA", allow_override=True)
    return library
