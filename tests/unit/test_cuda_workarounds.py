"""What is known to go wrong on CUDA, as far as a CPU can show that it is avoided."""

import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch.utils._python_dispatch import TorchDispatchMode

from mattekd import MattekdError
from mattekd.inference.onnx_session import open_session
from mattekd.model.architectures.timm import TimmBackbone
from mattekd.model.blocks.ops import channels_last
from mattekd.model.blocks.refiners import FastGuidedFilter


class Poolings(TorchDispatchMode):
    """Notes for each average pooling's backward pass whether it pads a channels-last input."""

    def __init__(self):
        super().__init__()
        self.affected = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator is torch.ops.aten.avg_pool2d_backward.default:
            self.affected.append(any(args[4]) and not args[1].is_contiguous())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("part", ["refiner", "timm"])
def test_no_gradient_goes_through_padded_channels_last_pooling(part):
    image, y = (channels_last(torch.rand(2, n, 32, 32)).requires_grad_() for n in (3, 4))
    if part == "timm":
        output = TimmBackbone("resnest14d")(image)[-1]
    else:
        output = FastGuidedFilter()(image, image, y, y)
    with Poolings() as poolings:
        output.sum().backward()
    assert poolings.affected
    assert not any(poolings.affected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="It needs a machine with no GPU.")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_may_not_go_over_to_the_cpu(monkeypatch, tmp_path):
    """It claims to have CUDA, as onnxruntime-gpu does on a machine that lacks the libraries."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    (path := tmp_path / "relu.onnx").write_bytes(model.SerializeToString())
    loaded, providers = [], ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loaded.append("CUDA"))
    open_session(path, "cpu", 1)
    assert not loaded
    with pytest.raises(MattekdError, match="cannot use cuda:0"):
        open_session(path, "cuda:0", 1)
    assert loaded
