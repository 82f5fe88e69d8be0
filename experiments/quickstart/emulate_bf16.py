"""Run a script in bf16 on a CPU that has no instructions for it, where torch's own is far slower.

    python experiments/quickstart/emulate_bf16.py .venv/bin/autorule run --out runs/bf16

Matrix products and attention work in fp32 on bf16 values, and round their results back. Native
kernels sum in fp32 too, but in another order, so a seed does not give the native run's replies.
"""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_attention = torch.nn.functional.scaled_dot_product_attention


def widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value


def in_fp32(product: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*tensors: torch.Tensor, **scales: float) -> torch.Tensor:
        wide = [*map(widened, tensors)]
        # With `out`, torch takes another kernel, and does not come back to this one.
        return product(*wide, **scales, out=wide[0].new_empty(0)).to(tensors[0].dtype)

    return kernel


def attention(*inputs: Any, **options: Any) -> torch.Tensor:
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else inputs[0].dtype
    rounded = [each.to(dtype) for each in inputs[:3]]
    options = {name: widened(value) for name, value in options.items()}
    with torch.autocast("cpu", enabled=False):
        return _attention(*map(widened, [*rounded, *inputs[3:]]), **options).to(dtype)


def main() -> None:
    kernels = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm"):
        kernels.impl(name, in_fp32(getattr(torch, name)), "CPU")
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    with (
        patch("torch.nn.functional.scaled_dot_product_attention", attention),
        patch("torch.cpu._is_avx512_bf16_supported", lambda: True),
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
