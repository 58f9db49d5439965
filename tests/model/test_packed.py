"""A model whose frozen weights stay packed computes what stock transformers does with the unpacked twin."""

import pytest
import torch
import torch.nn.functional as F
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from families import shrunk_model
from packed_checkpoints import FP8, KINDS, fp8, integers, packed_and_twin
from peft import PeftModel
from scoring import packer_of, scorer_of
from toys import assert_same_tensors, gradients, randomise_lora, save_model, stock_loss, tiny_model, uneven_examples
from transformers.integrations import moe

from ftcli.model.adapter import add_lora
from ftcli.model.base import config_alone
from ftcli.model.loading import load_model
from ftcli.model.packed import products
from ftcli.model.packed.tensor import PackedTensor
from ftcli.model.packed.weights import pack, packed_weights
from ftcli.model.structure import checkpoint_activations
from ftcli.recipe.models import BaseModel, Lora, Quantization

WIDE = {"hidden_size": 64, "intermediate_size": 96}


def in_nf4(weight, **options):
    padded = F.pad(weight, (0, -weight.shape[-1] % 64))
    return dequantize_4bit(*quantize_4bit(padded, quant_type="nf4", **options))[..., : weight.shape[-1]]


def in_int8(weight):
    groups = weight.split(64, -1)
    return torch.cat([(g / (g.abs().amax(-1, True) / 127)).round() * g.abs().amax(-1, True) / 127 for g in groups], -1)


def rounded_on_loading(build, rounding):
    """The checkpoint is whole, and the twin has what `rounding` makes of each weight."""

    def write(folder):
        model = build()
        save_model(model, folder / "packed")
        for name, weight in model.named_parameters():
            weight.data = rounding(name, weight.data).nan_to_num().contiguous()
        save_model(model, folder / "twin")

    return write


def as_qlora(is_transposed):
    def rounding(name, weight):
        if weight.ndim == 3:
            return in_nf4(weight.mT).mT if is_transposed else in_nf4(weight)
        if name.endswith("_proj.weight"):
            return dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=True))
        return weight

    return rounding


def tables_in_int8(name, weight):
    return in_int8(weight) if name.endswith(("embed_tokens.weight", "lm_head.weight")) else weight


NF4 = {"quantization": "nf4"}
INT8_TABLES = {"quantize_embeddings": True}
CASES = {
    "mxfp4 experts": (KINDS["mxfp4"], {}),
    "fp8 experts": (KINDS["fp8"], {}),
    "int4 experts": (KINDS["int4"], {}),
    "nf4 experts": (rounded_on_loading(lambda: tiny_model("mixtral", **WIDE), as_qlora(False)), NF4),
    "fp8": (lambda folder: packed_and_twin(tiny_model(), fp8((24, 24)), FP8, folder), {}),
    "int4, asymmetric": (lambda folder: packed_and_twin(tiny_model(**WIDE), *integers(4, 32, False), folder), {}),
    "tied table": (rounded_on_loading(lambda: tiny_model(tie_word_embeddings=True), tables_in_int8), INT8_TABLES),
    "two tables": (rounded_on_loading(lambda: tiny_model(hidden_size=96), tables_in_int8), INT8_TABLES),
    "nf4 gpt-oss": (rounded_on_loading(lambda: shrunk_model("gpt_oss", **WIDE), as_qlora(True)), NF4),
    "int8 rows": (lambda folder: packed_and_twin(tiny_model(), *integers(8, None, True), folder), {}),
}


@pytest.mark.parametrize("recomputes", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_are_those_of_the_twin(tmp_path, monkeypatch, case, recomputes):
    write, keys = CASES[case]
    write(tmp_path)
    if recomputes:  # and a weight is then several pieces, and experts are multiplied as on an older GPU
        monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *_: False)
        monkeypatch.setitem(products.UNPACKED_AT_ONCE, "cpu", 1000)
    base = config_alone(BaseModel(name=str(tmp_path / "packed"), **keys))
    model = load_model(base, torch.float32, keeps_packed=True)
    packed = packed_weights(model)
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]
    assert packed and all(isinstance(weight, PackedTensor) for weight in stacks)
    adapter = add_lora(model, base, Lora(r=2, experts=bool(stacks)), [])
    randomise_lora(model)
    adapter.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    twin = PeftModel.from_pretrained(
        type(model).from_pretrained(tmp_path / "twin"), tmp_path / "adapter", is_trainable=True
    )
    examples = uneven_examples()
    expected = stock_loss(twin, examples)
    expected.backward()

    if recomputes:
        checkpoint_activations(model)
    scorer = scorer_of(model).train()
    monkeypatch.delattr(PackedTensor, "unpacked")  # no operation may need a whole weight
    scores = scorer(packer_of(scorer, 999).batch(examples))
    loss = -(scores.log_probs * scores.weights).sum() / scores.weights.sum()
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), 1e-5)
    assert_same_tensors(gradients(model), gradients(twin.get_base_model()))


def test_the_backward_pass_keeps_only_packed_bytes():
    weight = torch.nn.Parameter(pack(torch.randn(48, 64), Quantization.NF4), requires_grad=False)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        F.linear(torch.randn(2, 3, 64, requires_grad=True), weight, torch.zeros(48))
    assert [type(tensor) for tensor in kept] == [PackedTensor]
    assert kept[0].packed.data_ptr() == weight.packed.data_ptr()


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_operation_gives_what_it_does_on_the_values(is_transposed, dtype):
    torch.manual_seed(0)
    stack = pack(torch.randn(4, 72, 80).to(dtype), Quantization.INT8, is_transposed)
    ids = torch.tensor([[3, 0], [0, 1]])
    operations = [
        *(lambda w: w[1], lambda w: w[:, 2], lambda w: w[..., 2], lambda w: w[1][3], lambda w: w[1].T[3]),
        *(lambda w: w[1:3, 8::2], lambda w: w[..., :7], lambda w: w[ids], lambda w: w[0][ids], lambda w: w[ids, ids]),
        *(lambda w: w.transpose(0, 1), lambda w: w.mT.contiguous(), lambda w: w.float(), lambda w: w.bfloat16()),
        *(lambda w: torch.cat([w, w], 1), lambda w: torch.cat([w, w], -1), lambda w: torch.cat([w, w * 2])),
        *(lambda w: torch.stack([w[0], w[2]]), lambda w: torch.stack([w[0], w[2]], 1), lambda w: w.chunk(2, 1)[1]),
        *(lambda w: F.embedding(ids, w[0]), lambda w: (w[0] * 1) @ w[1].T, lambda w: w.sum(1), lambda w: w.view(-1, 8)),
    ]
    for operation in operations:
        torch.testing.assert_close(operation(stack) + 0, operation(stack.unpacked()), rtol=0, atol=1e-4)
    with pytest.raises(TypeError, match="cannot be changed"):
        stack.mul_(2)
