"""Muon, Adafactor, 8-bit AdamW and LoRA+, against written-out formulas and their libraries' versions."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import assert_same_tensors, save_model, stock_loss, tiny_model, uneven_examples
from transformers import Adafactor as TheirAdafactor

from ftcli.forward.scorer import Scorer
from ftcli.model.weight_roles import hidden_matrices
from ftcli.optim import muon, optimizers
from ftcli.recipe.optimizers import Adafactor, AdamW, AdamW8bit, Muon, Sgd
from tests.forward.test_families import with_lora
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401
from tests.training.test_step import stepper, terms, weights

MUON = Muon(type="muon", weight_decay=0.1, epsilon=1e-3)


def orthogonalised(matrix, steps=5):
    """In float64, and by another route: the iteration is a polynomial in each singular value."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def muon_update(matrix, steps=5):
    return 0.2 * math.sqrt(max(matrix.shape)) * orthogonalised(matrix, steps)


def moved(model, start):
    return {name: after.double() - start[name] for name, after in weights(model).items()}


def assert_each_close(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).norm() <= tolerance * tensor.norm(), name


def stock_gradients(model):
    model.zero_grad()
    stock_loss(model, uneven_examples()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 3), st.sampled_from([1e-4, 1.0, 1e4]))
def test_newton_schulz_is_its_polynomial_in_the_singular_values(rows, columns, count, scale):
    stack = torch.randn(count, rows, columns, generator=torch.Generator().manual_seed(rows * columns)) * scale
    for found, matrix in zip(muon.newton_schulz(stack, 5, torch.float32), stack, strict=True):
        assert (found - orthogonalised(matrix)).norm() <= 1e-4 * found.norm()


@pytest.mark.parametrize("own", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("working", [torch.float32, torch.bfloat16])
def test_an_update_keeps_its_dtype_and_zero_stays_zero(own, working):
    update = muon.newton_schulz(torch.stack([torch.ones(3, 5), torch.zeros(3, 5)]).to(own), 5, working)
    assert update.dtype == own and update[0].all() and not update[1].any()


@pytest.mark.parametrize(
    ("native", "computes", "iterates"),
    [
        (True, torch.bfloat16, torch.bfloat16),
        (False, torch.bfloat16, torch.float32),
        (True, torch.float32, torch.float32),
    ],
)
def test_the_iteration_is_in_bf16_only_where_that_is_asked_for_and_fast(monkeypatch, native, computes, iterates):
    monkeypatch.setattr(optimizers, "has_bf16", lambda device: native)
    assert optimizers.build_optimizer(MUON, Scorer(tiny_model(), torch.device("cpu"), computes)).dtype == iterates


@pytest.mark.parametrize("changes", [{}, {"nesterov": False, "momentum": 0.5, "newton_schulz_steps": 3}])
def test_muon_equals_a_float64_reference_and_the_rest_is_adamw(changes):
    model, stock, options = tiny_model(), tiny_model().double(), MUON.model_copy(update=changes)
    steps, start, named = stepper(model, clip=0.5, optimizer=options), weights(model), dict(stock.named_parameters())
    momenta = {name: 0 for name in named if "_proj" in name}
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for name, p in named.items() if name not in momenta]
    adamw = torch.optim.AdamW(groups, 0.01, eps=1e-3)
    for step in range(1, 4):
        gradients = stock_gradients(stock)
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        adamw.step()
        for name in momenta:
            momenta[name] = options.momentum * momenta[name] + gradients[name]
            ahead = gradients[name] + options.momentum * momenta[name] if options.nesterov else momenta[name]
            named[name].data = named[name].data * (1 - 0.01 * 0.1) - 0.01 * muon_update(
                ahead, options.newton_schulz_steps
            )
        steps.train(step, terms(), 0.01)
    assert_each_close(moved(model, start), moved(stock, start), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_equals_torchs_to_bf16_precision(dtype):
    model, stock = tiny_model(), tiny_model()
    engine, start = stepper(model, optimizer=MUON).engine, weights(model)
    engine.optimizer.dtype = dtype
    pairs = {n: (p, stock.get_parameter(n)) for n, p in model.named_parameters() if "_proj" in n}
    theirs = torch.optim.Muon([p for _, p in pairs.values()], 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for ours, other in pairs.values():
            other.grad = torch.randn_like(ours)
            ours.grad = other.grad.clone()
        engine.step(0.01, 1.0)
        theirs.step()
    ours, other = ({name: moved(one, start)[name] for name in pairs} for one in (model, stock))
    assert_each_close(ours, other, 8 * torch.finfo(torch.bfloat16).eps)


def by_head(matrix):
    return [matrix.view(4, 3, 8, -1)[:, role].flatten(0, 1) for role in range(3)]


FUSED = {  # a weight, and the matrices in it, written out from each model's forward pass
    "phi3": ("qkv_proj.weight", lambda w: w.split([32, 16, 16])),
    "phi3 mlp": ("gate_up_proj.weight", lambda w: w.chunk(2)),
    "phi3 lora": ("qkv_proj.lora_B.default.weight", lambda w: w.split([32, 16, 16])),
    "phi3 lora A": ("qkv_proj.lora_A.default.weight", lambda w: [w]),
    "gpt2": ("c_attn.weight", lambda w: w.chunk(3, dim=1)),
    "gpt2 lora": ("c_attn.lora_B.default.weight", lambda w: w.chunk(3)),
    "gpt_neox": ("query_key_value.weight", by_head),
    "mixtral": ("experts.gate_up_proj", lambda w: [half for expert in w for half in expert.chunk(2)]),
    "mixtral down": ("experts.down_proj", list),
    "gpt_oss": ("experts.gate_up_proj", lambda w: [expert[:, first::2] for expert in w for first in (0, 1)]),
}


@pytest.mark.parametrize("case", FUSED)
def test_each_matrix_in_a_fused_weight_is_orthogonalised_by_itself(case):
    model = with_lora(tiny_model(case.split()[0])) if "lora" in case else tiny_model(case.split()[0])
    ending, matrices = FUSED[case]
    name, weight = next((name, p) for name, p in model.named_parameters() if name.endswith(ending))
    engine, start = stepper(model, optimizer=Muon(type="muon")).engine, weights(model)
    gradient = torch.randn_like(weight)
    weight.grad = gradient.clone()
    engine.step(1.0, 1.0)
    expected = {index: -muon_update(matrix) for index, matrix in enumerate(matrices(gradient))}
    assert_each_close(dict(enumerate(matrices(moved(model, start)[name]))), expected, 1e-4)


@pytest.mark.parametrize(
    ("family", "adapter", "expected"),
    [
        ("gpt2", None, "c_attn c_proj c_fc"),
        ("opt", None, "q_proj k_proj v_proj out_proj fc1 fc2 project_in project_out"),
        ("mamba", None, "in_proj x_proj dt_proj out_proj"),
        ("gpt_oss", None, "q_proj k_proj v_proj o_proj experts"),
        ("qwen2_moe", None, "q_proj k_proj v_proj o_proj experts gate_proj up_proj down_proj"),
        ("phimoe", None, "q_proj k_proj v_proj o_proj experts"),
        ("llama", {"target_modules": ["v_proj", "lm_head", "embed_tokens"], "dora": True}, "v_proj"),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm", "o_proj"]}, "v_proj o_proj"),
    ],
)
def test_muon_never_takes_an_embedding_head_norm_bias_or_router(family, adapter, expected):
    model = with_lora(tiny_model(family), **adapter) if adapter else tiny_model(family)
    taken = hidden_matrices(model)
    names = [name for name, p in model.named_parameters() if p in taken]
    assert {
        name.split(".lora_")[0].split(".modules_to")[0].removesuffix(".weight").split(".")[-1 - ("experts." in name)]
        for name in names
    } == set(expected.split())
    assert not [name for name in names if "bias" in name or "magnitude" in name]


def test_muon_sees_each_whole_matrix_once_a_step(monkeypatch):
    model, seen, iterate = tiny_model(), [], muon.newton_schulz
    monkeypatch.setattr(muon, "newton_schulz", lambda stack, *more: seen.extend(stack.clone()) or iterate(stack, *more))
    monkeypatch.setattr(muon, "STACK", 3 * 32 * 48)
    stepper(model, budget=1, optimizer=Muon(type="muon", momentum=0)).train(1, terms(), 0.0)
    expected = [gradient for name, gradient in stock_gradients(tiny_model()).items() if "_proj" in name]
    assert len(seen) == len(expected) == 14
    assert all(any(g.shape == s.shape and (g - s).norm() < 1e-5 * g.norm() for s in seen) for g in expected)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_adafactor_equals_transformers(family):
    model, stock = tiny_model(family), tiny_model(family)
    steps, start = stepper(model, optimizer=Adafactor(type="adafactor", weight_decay=0.1)), weights(model)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in stock.parameters()]
    theirs = TheirAdafactor(groups, 0.01, scale_parameter=False, relative_step=False)
    for step in range(1, 4):
        stock_gradients(stock)
        theirs.step()
        steps.train(step, terms(), 0.01)
    assert_each_close(moved(model, start), moved(stock, start), 1e-3)


def test_8_bit_adamw_stays_near_adamw_in_a_quarter_of_the_state():
    model, exact = tiny_model(intermediate_size=128), tiny_model(intermediate_size=128)
    start, lean = weights(model), stepper(model, optimizer=AdamW8bit(type="adamw_8bit", weight_decay=0.1))
    for steps in (lean, stepper(exact, optimizer=AdamW(weight_decay=0.1))):
        for step in range(1, 4):
            steps.train(step, terms(), 1e-3)
    assert_each_close(moved(model, start), moved(exact, start), 0.1)
    state = {key: shard.values for key, shard in lean.engine.shards()}
    assert state["state1/model.layers.0.mlp.up_proj.weight"].dtype == torch.uint8
    assert state["state2/model.embed_tokens.weight"].dtype == torch.float32


@pytest.mark.parametrize("options", [Sgd(type="sgd"), AdamW(), Muon(type="muon"), Adafactor(type="adafactor")])
def test_lora_plus_speeds_up_b_alone(options):
    plain = with_lora(tiny_model())
    model, start = copy.deepcopy(plain), weights(plain)
    stepper(plain, optimizer=options).train(1, terms(), 0.01)
    stepper(model, optimizer=options, lora_plus=4).train(1, terms(), 0.01)
    expected = {name: change * (4 if "lora_B" in name else 1) for name, change in moved(plain, start).items()}
    assert_same_tensors(moved(model, start), expected)


def test_a_norm_or_a_bias_with_two_dimensions_does_not_decay():
    for model in (tiny_model("gpt_oss"), tiny_model("cohere", use_qk_norm=True)):
        decayed = {p for g in optimizers.parameter_groups(model, 0.1, 1) if g["weight_decay"] for p in g["params"]}
        spared = [name for name, p in model.named_parameters() if p.ndim > 1 and p not in decayed]
        assert {name.split(".")[-2] for name in spared} in ({"experts"}, {"q_norm", "k_norm"})


@pytest.mark.parametrize("optimizer", ["muon", "muon_clip, tau: 1", "adafactor", "adamw_8bit"])
@pytest.mark.slow_after(1)
def test_stop_and_resume_is_bit_exact(project, stop, optimizer):  # noqa: F811
    project.recipe["base_model"] = str(save_model(tiny_model(intermediate_size=128), project.folder / "base"))
    settings = [f"optimizer={{learning_rate: 0.01, weight_decay: 0.1, type: {optimizer}}}", "trainer.max_steps=5"]
    stop(2, *settings)
    assert "Resuming after step 2" in project.run("train", *settings).stderr
    assert result(project) == unbroken(project, *settings)
    assert project.metrics()[-1]["loss"] < project.metrics()[0]["loss"] - 0.5


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("optimizer.type=adamw_8bit engine.type=fsdp", "shards would cut differently"),
        ("optimizer.type=muon_clip adapter.r=4", "an adapter leaves frozen"),
        ("optimizer.type=muon optimizer.tau=50", "set optimizer.type to muon_clip"),
        ("optimizer.type=adafactor optimizer.epsilon=0.1", "has no effect with this optimizer"),
        ("optimizer.type=muon optimizer.nesterov=sometimes", "true or false"),
        ("optimizer.type=paged_adamw_8bit", "Did you mean adamw_8bit?"),
    ],
)
def test_what_would_not_take_effect_is_refused(project, overrides, said):
    assert said in project.run("validate", *overrides.split(), status=2).stderr
