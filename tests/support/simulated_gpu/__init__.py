"""A simulated GPU: a `cuda:0` that lives in host memory. It shows neither speed nor numerics.

Its tensors have the CUDA dispatch key, so `is_cuda`, CUDA's autocast, autograd's device thread and
DeepSpeed's CUDA accelerator are the real ones. The kernels are the CPU's, and gloo stands in for
NCCL. It needs torch's CUDA wheel, uses private names and cannot be undone, so only the ranks of
`Ranks(..., simulated_gpu=True)` have it.
"""
