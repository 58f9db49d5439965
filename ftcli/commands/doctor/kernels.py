"""Checks of the fast path against the stock model: attention, compiled layers, a shared prefix and the sampler."""

from typing import Any

import numpy as np
import torch

from ftcli.commands.doctor import stock
from ftcli.commands.doctor.checks import SkippedError, require
from ftcli.commands.doctor.random_models import SMALL_VOCABULARY
from ftcli.commands.doctor.sandbox import Sandbox
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks
from ftcli.forward.attention import flex
from ftcli.forward.scorer import Scorer
from ftcli.forward.self_check import Verdict, self_check
from ftcli.generation.decode_loop import can_use_cache
from ftcli.generation.episodes import one_turn_episodes
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Prompt, SamplingParams
from ftcli.model.adapter import add_lora, stand_ins_for_zeros
from ftcli.model.base import open_base
from ftcli.model.loading import load_model
from ftcli.model.precision import DTYPES
from ftcli.recipe.models import BaseModel
from ftcli.recipe.sampling import Sampling
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.runner import ModelRunner


def tree_attention(sandbox: Sandbox) -> str:
    """With torch's own kernels, and the fused layers."""
    scorer, verdict = _checked(sandbox, try_flex=False)
    _require_tree(sandbox, verdict)
    require(sandbox.recipe or not verdict.reasons, f"The self-check chose {verdict}.")
    return _against_stock(sandbox, scorer)


def flex_attention(sandbox: Sandbox) -> str:
    """The compiled kernel."""
    if not flex.suits(sandbox.device):
        raise SkippedError("It is for NVIDIA GPUs from Ampere on. Here the tree is attended by subtree.")
    if sandbox.recipe and sandbox.recipe.engine.attention != "auto":
        raise SkippedError("The recipe's engine.attention turns it off.")
    scorer, verdict = _checked(sandbox, try_flex=True)
    _require_tree(sandbox, verdict)
    require(verdict.path.flex, f"The self-check chose {verdict}.")
    return _against_stock(sandbox, scorer)


def shared_prefix(sandbox: Sandbox) -> str:
    """Its keys and values are kept from one micro-batch to the next."""
    scorer, verdict = _checked(sandbox, try_flex=False)
    if not verdict.path.carries_prefixes and sandbox.recipe:
        raise SkippedError("This model computes a shared prefix in each micro-batch.")
    require(verdict.path.carries_prefixes, "The self-check found that it changes the result.")
    return _against_stock(sandbox, scorer, budget=300, unscored=260)


def compiled_layers(sandbox: Sandbox) -> str:
    """With the loss, and on a GPU the steps of decoding."""
    asked = sandbox.recipe.engine.compile if sandbox.recipe else "auto"
    if not asked or (asked == "auto" and sandbox.device.type != "cuda"):
        raise SkippedError("engine.compile is off here.")
    scorer, verdict = _checked(sandbox, try_flex=False, try_compiling=True)
    require(verdict.path.compiled, f"The self-check chose {verdict}.")
    require(verdict.path.compiles_steps == verdict.path.replays_steps, f"{'; '.join(verdict.notes)}.")
    said = _against_stock(sandbox, scorer)
    require(scorer.path.compiled, "Compiling failed on a longer batch.")
    return said + (f"; {_sampled_against_stock(sandbox, scorer)}" if verdict.path.compiles_steps else "")


def cuda_graphs(sandbox: Sandbox) -> str:
    """Steps of decoding are recorded and replayed. `sampler` compares what they draw."""
    if sandbox.device.type != "cuda":
        raise SkippedError("They are for NVIDIA GPUs.")
    _, verdict = _checked(sandbox, try_flex=False)
    if not verdict.path.replays_steps and sandbox.recipe:
        raise SkippedError(f"{'; '.join(verdict.notes) or 'This model samples without them'}.")
    require(verdict.path.replays_steps, f"{'; '.join(verdict.notes)}.")
    return "a replayed step gives the stock model's scores"


def sampler(sandbox: Sandbox) -> str:
    """Each drawn token has the log-probability that the stock model gives it. Many stop ids make rows end unevenly."""
    return _sampled_against_stock(sandbox, _checked(sandbox, try_flex=False)[0])


def _runner(scorer: Scorer, budget: int) -> ModelRunner:
    packer = Packer(scorer.path.layout, budget, carries_prefixes=scorer.path.carries_prefixes)
    return ModelRunner(scorer, scorer, Ranks(scorer.device), False, packer)


def _sampled_against_stock(sandbox: Sandbox, scorer: Scorer) -> str:
    runner = _runner(scorer, budget=20)  # so small that some groups wait for the rows that others free
    shared = _random_ids(30, seed=0)
    prompts = [shared + _random_ids(length, seed=length) for length in (1, 5, 9, 12, 14, 40)]
    asked = [Prompt(np.array(ids, np.int32), [(len(ids), row) for row in range(4)], 16) for ids in prompts]
    params = SamplingParams(Sampling(max_new_tokens=16), range(0, SMALL_VOCABULARY, 16))
    drawn = iter(LocalGenerator(runner).submit(one_turn_episodes(asked), params)())
    model = _with_adapter(sandbox, stock.stock_model(sandbox.users_model(), sandbox.device))
    samples = [(prompt.ids.tolist(), next(drawn)) for prompt in asked for _ in prompt.seeds]
    with torch.no_grad():
        expected = torch.cat([stock.log_probs(model, ids + one.ids)[len(ids) - 1 :] for ids, one in samples])
    error = stock.relative_error(torch.tensor([value for _, one in samples for value in one.log_probs]), expected)
    said = f"{len(expected)} tokens' log-probabilities differ from the stock model's by {error:.0e}"
    require(error <= stock.TOLERANCE[sandbox.precision] / 5, f"{said}.")
    return said + ("" if can_use_cache(scorer) else ", through transformers' generate")


def _checked(sandbox: Sandbox, try_flex: bool, try_compiling: bool = False) -> tuple[Scorer, Verdict]:
    dtype = DTYPES[sandbox.precision]
    model = load_model(open_base(BaseModel(**sandbox.users_model())), dtype, sandbox.device)
    scorer = Scorer(_with_adapter(sandbox, model), sandbox.device, dtype, dropout=False)
    return scorer, self_check(scorer, scorer, _random_ids(24, seed=0), try_flex=try_flex, try_compiling=try_compiling)


def _with_adapter(sandbox: Sandbox, model: Any) -> Any:
    """Always the same one, and not zero."""
    torch.manual_seed(0)
    add_lora(model, open_base(BaseModel(**sandbox.users_model())), sandbox.lora, [])
    for matrix, value in stand_ins_for_zeros(model):
        matrix.detach().copy_(value)
    return model.eval()


def _require_tree(sandbox: Sandbox, verdict: Verdict) -> None:
    """Some families do not suit it, and train on padded rows. The tiny Llama does."""
    if verdict.path.layout != "tree" and sandbox.recipe:
        raise SkippedError(f"This model trains on {verdict}.")
    require(verdict.path.layout == "tree", f"The self-check chose {verdict}.")


def _against_stock(sandbox: Sandbox, scorer: Scorer, budget: int = 2048, unscored: int = 1) -> str:
    """On a tree that spans several of the kernel's blocks, which the self-check's does not."""
    trunk = _random_ids(270, seed=1)
    rows = [trunk + _random_ids(140, seed=2), trunk + _random_ids(5, seed=3), trunk[:20] + _random_ids(90, seed=4)]
    weights = [np.arange(len(row)) >= min(unscored, len(row) - 1) for row in rows]
    examples = [Example("", (TokenSequence.of(row, own.tolist()),)) for row, own in zip(rows, weights, strict=True)]
    total = torch.zeros((), device=scorer.device)
    for batch, *_ in _runner(scorer, budget).micro_batches(examples):
        (own := CrossEntropy().sums(scorer, batch)["loss"]).backward()  # undivided, so that nothing underflows in fp16
        total += own.detach()
    count = CrossEntropy().count(examples)

    model = _with_adapter(sandbox, stock.stock_model(sandbox.users_model(), sandbox.device))
    (expected := stock.cross_entropy(model, examples)).backward()
    loss = stock.relative_error(total / count, expected)
    gradient = stock.relative_error(stock.flat_gradient(scorer) / count, stock.flat_gradient(model))
    said = f"{scorer.config.model_type} in {sandbox.precision}: the loss differs from the stock fp32 one by {loss:.0e}"
    said += f", the gradient by {gradient:.0e}"
    tolerance = stock.TOLERANCE[sandbox.precision]
    require(loss <= tolerance / 10 and gradient <= tolerance, f"{said}.")
    return said


def _random_ids(count: int, seed: int) -> list[int]:
    return list(np.random.RandomState(seed).randint(3, SMALL_VOCABULARY, count).tolist())
