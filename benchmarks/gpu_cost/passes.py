"""A forward and backward pass of an 8B model with LoRA, on tensors that have shapes and no values."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_cost.inductor import priced_by
from benchmarks.gpu_cost.prices import RANK, Cost, Meter
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import tree_batch
from ftcli.forward import compile as compiler
from ftcli.forward.attention import flex
from ftcli.forward.compile import compile_layers
from ftcli.forward.fused.layers import fuse_layers
from ftcli.forward.scorer import Scorer
from ftcli.trainers.sft import CrossEntropy

CUDA = torch.device("cuda", 0)
ROWS, LENGTH = 8, 1001  # so 8,000 tokens are scored
_HEADS = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
MODELS = {
    "llama": _HEADS | {"vocab_size": 128256, "intermediate_size": 14336, "num_hidden_layers": 32},
    "qwen3": _HEADS | {"vocab_size": 151936, "intermediate_size": 12288, "num_hidden_layers": 36},
}
TOOLS = ("transformers + peft", "ftcli, not compiled", "ftcli")


class Traced(NamedTuple):
    cost: Cost
    kept: int  # bytes, for the backward pass
    sources: list[str]  # Inductor's code for each graph


class _Attention(torch.autograd.Function):
    """Keeps what a flash kernel keeps. Its own time is left out, since it depends on the rows' lengths."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs, result := torch.empty_like(inputs[0]))
        return result

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(x) for x in context.saved_tensors[:3])


_attend: Any = _Attention.apply


def trace(family: str, tool: str, **changes: int) -> Traced:
    """`changes` are to the model's config."""
    meter = Meter()
    sources: list[str] = []
    own = torch.compile

    def compile_for_prices(function: Any, options: dict[str, Any], **settings: Any) -> Any:
        return own(function, backend=priced_by(meter, options, sources), **settings)

    torch._dynamo.reset()
    compiler._compiled.cache_clear()
    model = _meta_model(family, changes)
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "compile", compile_for_prices))
        stack.enter_context(patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(patch.object(torch.cuda, "is_current_stream_capturing", lambda: False))
        stack.enter_context(patch.object(flex, "kernel", lambda: lambda *given: [_attend(*given[:3])]))
        loss = _stock_pass(model) if tool == TOOLS[0] else _our_pass(model, compiled=tool == TOOLS[2])
        with FakeTensorMode(allow_non_fake_inputs=True):
            _give_fake_weights(model)
            loss().backward()  # which compiles
            model.zero_grad()
            meter.cost = Cost()
            with meter:
                value, kept = _with_kept_bytes(model, loss)
                value.backward()
    return Traced(meter.cost, kept, sources)


def _meta_model(family: str, changes: dict[str, int]) -> Any:
    with torch.device("meta"):
        config = AutoConfig.for_model(family, **MODELS[family] | changes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    return model


def _give_fake_weights(model: nn.Module) -> None:
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            fake = torch.empty(old.shape, dtype=torch.float32 if old.requires_grad else old.dtype, device=CUDA)
            setattr(module, name, nn.Parameter(fake, old.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=CUDA))


def _stock_pass(model: Any) -> Callable[[], Tensor]:
    AttentionInterface.register("left_out", lambda _, *given, **__: (_attend(*given[:3]).transpose(1, 2), None))
    model.set_attn_implementation("left_out")

    def loss() -> Any:
        ids = torch.zeros(ROWS, LENGTH, dtype=torch.int64, device=CUDA)
        with torch.autocast("cuda", torch.bfloat16):
            return model(ids, labels=ids, use_cache=False).loss

    return loss


def _our_pass(model: Any, compiled: bool) -> Callable[[], Tensor]:
    """The rows share nothing."""
    rows = np.random.RandomState(0).randint(9999, size=(ROWS, LENGTH)).tolist()
    batch = tree_batch([Example("", (TokenSequence.of(row, [0.0] + [1.0] * (LENGTH - 1)),)) for row in rows])
    scorer = Scorer(model, CUDA, torch.bfloat16, dropout=False)
    active = scorer.optimizations
    names = {"prefix_tree", "cascade", "chunked_head", "flex"}
    is_ready = False

    def loss() -> Tensor:
        nonlocal is_ready
        if not is_ready:
            scorer.train()
            active.use(names)
            fuse_layers(model, lambda: scorer(batch))
            compile_layers(model, active.compiler, active.last_layer)
            active.use(names | {"compile"} if compiled else names)
            is_ready = True
        return CrossEntropy().sums(scorer, batch)["loss"]

    return loss


def _with_kept_bytes(model: nn.Module, loss: Callable[[], Tensor]) -> tuple[Tensor, int]:
    """Those that the loss's graph holds, apart from the weights."""
    value = loss()
    storages = {}
    nodes: list[Any] = [value.grad_fn]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
        for tensor in (leaf for leaf in torch.utils._pytree.tree_leaves(saved) if isinstance(leaf, Tensor)):
            storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
    weights = {parameter.untyped_storage()._cdata for parameter in model.parameters()}
    return value, sum(storage.nbytes() for key, storage in storages.items() if key not in weights)
