"""Holds the checks of what saves memory by rounding: quantised weights, compact tuning, and training for a format."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.commands.doctor import random_models, stock
from ftcli.commands.doctor.checks import SkippedError, require
from ftcli.commands.doctor.runs import first_step_against_stock, losses, require_extra, trained
from ftcli.commands.doctor.sandbox import Sandbox
from ftcli.commands.train import Outcome
from ftcli.forward.tolerances import relative_error
from ftcli.model.grids import grids_of
from ftcli.model.packed.packing import FP4, INT4, Packing
from ftcli.model.packed.tensor import PackedTensor
from ftcli.model.precision import DTYPES, has_bf16
from ftcli.recipe.trainers import Precision, ServedFormat

_EXPERTS, _WIDTH, _GROUP = 4, 128, 32
_LEARNING = {"learning_rate": 1e-3}


def qlora(sandbox: Sandbox) -> str:
    """Checks LoRA on a mixture of experts in nf4, with its embedding in 8 bits. It must start near the whole model.

    Four bits round the weights, so the losses cannot be equal.
    """
    require_extra("bitsandbytes")
    whole = sandbox.model("experts", random_models.mixture())
    base = whole | {"quantization": "nf4", "quantize_embeddings": True}
    outcome = trained(sandbox, base_model=base, adapter={"experts": True}, optimizer=_LEARNING)
    first = outcome.history.steps[0]["loss"]
    expected = stock.cross_entropy(stock.stock_model(whole), list(outcome.data.preview)).item()
    require(abs(first / expected - 1) < 0.05, f"The first loss is {first:.3f}, and unquantised it is {expected:.3f}.")
    return _falling_losses(outcome)


def packed(sandbox: Sandbox, kind: str) -> str:
    """Checks the products with a layer and with experts in fp8, mxfp4 or int4, and their gradients, against the CPU."""
    if kind == "int4":
        require_extra("compressed-tensors")
    dtype = DTYPES[sandbox.precision]
    stack = _random_experts(kind)
    rows = torch.randn(24, _WIDTH, generator=torch.Generator().manual_seed(0))
    found = _products(rows.to(sandbox.device, dtype), stack.to(sandbox.device, dtype))
    error = max(map(relative_error, found, _products(rows, stack.unpacked())))
    detail = f"products and their gradient differ from those of the unpacked weights by {error:.0e}"
    require(error <= stock.tolerance(sandbox.precision), f"In {kind}, {detail}.")
    return detail


def _random_experts(kind: str) -> PackedTensor:
    rng = torch.Generator().manual_seed(0)
    scales = torch.exp2(torch.randint(-8, -5, (_EXPERTS, _WIDTH, _WIDTH // _GROUP), generator=rng).float())
    codes = torch.randint(256, (_EXPERTS, _WIDTH, _WIDTH // 2), generator=rng).to(torch.uint8)
    if kind == "fp8":
        codes = torch.randn(_EXPERTS, _WIDTH, _WIDTH, generator=rng).to(torch.float8_e4m3fn)
    if kind == "mxfp4":
        scales = scales.to(torch.float8_e8m0fnu)
    packing = Packing({"fp8": "float8_e4m3fn", "mxfp4": FP4, "int4": INT4}[kind], _WIDTH, _GROUP, scales.dtype)
    return PackedTensor(packing.join(codes, scales), packing, torch.float32)


def _products(rows: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows passed through one matrix and then through the experts, and the rows' gradient."""
    from transformers.integrations.moe import _grouped_mm

    rows = rows.detach().requires_grad_()
    ends = torch.tensor([8, 8, 13, len(rows)], dtype=torch.int32).to(rows.device)
    outputs = _grouped_mm(F.linear(rows, experts[1]), experts.mT, ends)
    return outputs.detach(), torch.autograd.grad(outputs, rows, rows.detach())[0]


def compact(sandbox: Sandbox) -> str:
    """Checks two steps of compact full fine-tuning, in several micro-batches, and the first against the stock model."""
    require_extra("bitsandbytes")
    if sandbox.device.type != "cpu" and not has_bf16(sandbox.device):
        raise SkippedError("This GPU has no bf16.")
    options = {"precision": Precision.BF16, "micro_batch_tokens": 128}
    outcome = trained(sandbox, trainer=options, optimizer=_LEARNING | {"compact": True})
    return f"{_falling_losses(outcome)}; {first_step_against_stock(sandbox, outcome, Precision.BF16)}"


def quantize_for(sandbox: Sandbox) -> str:
    """Checks that the device rounds to each served format as the CPU does, and that LoRA learns through q4_0."""
    model = stock.stock_model(sandbox.tiny_model())
    for served in ServedFormat:
        for weight, grid in grids_of(model, served).items():
            is_same = torch.equal(grid.rounded(weight.to(sandbox.device)).cpu(), grid.rounded(weight))
            require(is_same, f"This device rounds to {served} differently from the CPU, which writes the export.")
    outcome = trained(sandbox, trainer={"quantize_for": "q4_0"}, adapter={"type": "lora"}, optimizer=_LEARNING)
    return f"it rounds as the CPU does; {_falling_losses(outcome)}"


def _falling_losses(outcome: Outcome) -> str:
    first, second = (line["loss"] for line in outcome.history.steps)
    require(second < first, f"The loss rose from {first:.3f} to {second:.3f}.")
    return losses(outcome)
