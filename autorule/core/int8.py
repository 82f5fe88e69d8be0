"""Run a model's linear layers in 8-bit integers on an x86 CPU.

A teacher then runs 3 times as fast as in fp32, in a quarter of the memory, and 1.9 times as fast as
with torchao uncompiled (`experiments/libraries`), which is why this is kept. torch's own dynamic
quantisation gives a whole batch one scale, so one outlier blurs every row and a row's result
depends on its neighbours. Here each token has its own scale, and a Hadamard rotation first spreads
its outliers over their block (as in QuaRot).
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard

_BLOCK = 32
_ZERO = 128  # The kernels take unsigned inputs.
_FEWEST_OUTPUTS = 16  # A classifier's head costs nothing, and decides everything.
_FBGEMM_LINEAR = "linear_with_input_q_dq_qweight_dq_output_fp32"

_Product = Callable[[torch.Tensor], torch.Tensor]


def quantize(model: Any, dtype: str) -> Any:
    """In place and layer by layer, so the model is never whole in fp32. The rest takes `dtype`."""
    layers = [
        (parent, name)
        for parent in model.modules()
        for name, layer in parent.named_children()
        if type(layer) is torch.nn.Linear and layer.out_features >= _FEWEST_OUTPUTS
    ]
    # Copied first, so that each memory-mapped file is let go with its last linear layer.
    replaced = {getattr(parent, name) for parent, name in layers}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if name != "weight" or module not in replaced:
                weight.data = weight.data.to(getattr(torch, dtype), copy=True)
    del replaced
    for parent, name in layers:
        setattr(parent, name, Int8Linear(getattr(parent, name)))
    return model


class Int8Linear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self._block = math.gcd(layer.in_features, _BLOCK)
        has_vnni = torch.cpu._is_vnni_supported()
        # Without VNNI, pairs of products are summed in 16 bits, which 8-bit weights overflow.
        largest = 127 if has_vnni else 63
        parts = [self._rounded(rows, largest) for rows in layer.weight.detach().split(2048)]
        weight = torch.cat([rows.to(torch.int8) for rows, _ in parts])
        scales = torch.cat([scales for _, scales in parts])[:, 0]
        # There oneDNN also repacks the weights at each call. FBGEMM does not, but is deprecated.
        has_fbgemm = hasattr(torch.ops.quantized, _FBGEMM_LINEAR)
        self._product = (_fbgemm if has_fbgemm and not has_vnni else _onednn)(weight, scales)
        self.bias = layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows, scales = self._rounded(inputs.reshape(-1, inputs.shape[-1]), 127)
        outputs = self._product(rows).mul_(scales)
        if self.bias is not None:
            outputs += self.bias
        return outputs.to(inputs.dtype).view(*inputs.shape[:-1], -1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Linear":
        return self  # It never changes, and a packed weight cannot be copied.

    def _rounded(self, rows: torch.Tensor, largest: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Rotated rows as whole numbers, and their scales. In a product, the rotations cancel."""
        rows = (rows.float().reshape(-1, self._block) @ _rotation(self._block)).view(rows.shape)
        peaks = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        scales = peaks.clamp_(min=1e-12) / largest
        return rows.div_(scales).round_(), scales


def _onednn(weight: torch.Tensor, scales: torch.Tensor) -> _Product:
    packed = torch.ops.onednn.qlinear_prepack(weight, None)
    zeros = torch.zeros(len(scales), dtype=torch.long)
    return lambda rows: torch.ops.onednn.qlinear_pointwise(
        rows.to(torch.int8).view(torch.uint8).bitwise_xor_(_ZERO), 1.0, _ZERO,
        packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip


def _fbgemm(weight: torch.Tensor, scales: torch.Tensor) -> _Product:
    zeros = torch.zeros(len(scales), dtype=torch.long)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        weight = torch._make_per_channel_quantized_tensor(weight, scales.double(), zeros, 0)
    packed = torch.ops.quantized.linear_prepack(weight, None)
    linear = getattr(torch.ops.quantized, _FBGEMM_LINEAR)
    return lambda rows: linear(rows, 1.0, _ZERO, packed)


@cache
def _rotation(size: int) -> torch.Tensor:
    return torch.from_numpy(hadamard(size) / math.sqrt(size)).float()
