"""Every use that the teachers make of a private part of PyTorch.

None of these has a public twin in PyTorch 2.16. Look here first when an upgrade breaks a teacher.
"""

import torch
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available()

_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Computes `F.linear` with oneDNN. It needs `HAS_ONEDNN`, and float32 tensors on the CPU."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def mark_first_axis_dynamic(tensor: Tensor) -> None:
    """Asks `torch.compile` for a graph that accepts any length of this tensor's first axis."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def plain_attributes(module: nn.Module) -> dict[str, object]:
    """Returns a module's attributes, other than its parameters, buffers and submodules."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_REGISTRIES}
