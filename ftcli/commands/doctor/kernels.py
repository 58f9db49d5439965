"""Checks of the fast path against the stock model: attention over a prefix tree, and the sampler."""

from typing import Any

import numpy as np
import torch

from ftcli.commands.doctor import stock
from ftcli.commands.doctor.checks import SkippedError, require
from ftcli.commands.doctor.random_models import SMALL_VOCABULARY
from ftcli.commands.doctor.sandbox import Sandbox
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer, tree_batch
from ftcli.engines.ranks import Ranks
from ftcli.forward import flex
from ftcli.forward.scorer import Scorer
from ftcli.forward.self_check import Verdict, self_check
from ftcli.model.adapter import add_lora, stand_ins_for_zeros
from ftcli.model.base import open_base
from ftcli.model.loading import load_model
from ftcli.model.precision import DTYPES
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import Sampling
from ftcli.sampling.sampler import Prompt, Settings, can_use_cache
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.micro_batches import MicroBatchRunner


def tree_attention(sandbox: Sandbox) -> str:
    """By subtree, with torch's own kernels."""
    scorer, verdict = _checked(sandbox, try_flex=False)
    _require_tree(sandbox, verdict)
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


def sampler(sandbox: Sandbox) -> str:
    """Each drawn token has the log-probability that the stock model gives it. Many stop ids make rows end unevenly."""
    scorer, verdict = _checked(sandbox, try_flex=False)
    runner = MicroBatchRunner(scorer, scorer, Ranks(sandbox.device), False, Packer(verdict.path.layout, 2048))
    shared = _random_ids(30, seed=0)
    prompts = [shared + _random_ids(length, seed=length) for length in (1, 9, 40)]
    asked = [Prompt(np.array(ids, np.int32), [(len(ids), row) for row in range(4)], 16) for ids in prompts]
    groups = runner.sample(asked, Settings(Sampling(max_new_tokens=16), range(0, SMALL_VOCABULARY, 16)))
    model = _with_adapter(sandbox, stock.stock_model(sandbox.users_model(), sandbox.device))
    samples = [(ids, sample) for ids, group in zip(prompts, groups, strict=True) for sample in group]
    with torch.no_grad():
        expected = torch.cat([stock.log_probs(model, ids + one.ids)[len(ids) - 1 :] for ids, one in samples])
    error = stock.relative_error(torch.tensor([value for _, one in samples for value in one.log_probs]), expected)
    said = f"{len(expected)} tokens' log-probabilities differ from the stock model's by {error:.0e}"
    require(error <= stock.TOLERANCE[sandbox.precision] / 5, f"{said}.")
    return said + ("" if can_use_cache(scorer) else ", through transformers' generate")


def _checked(sandbox: Sandbox, try_flex: bool) -> tuple[Scorer, Verdict]:
    dtype = DTYPES[sandbox.precision]
    model = load_model(open_base(BaseModel(**sandbox.users_model())), dtype, sandbox.device)
    scorer = Scorer(_with_adapter(sandbox, model), sandbox.device, dtype, dropout=False)
    return scorer, self_check(scorer, scorer, _random_ids(24, seed=0), try_flex=try_flex)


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


def _against_stock(sandbox: Sandbox, scorer: Scorer) -> str:
    """On a tree that spans several of the kernel's blocks, which the self-check's does not."""
    trunk = _random_ids(270, seed=1)
    rows = [trunk + _random_ids(140, seed=2), trunk + _random_ids(5, seed=3), trunk[:20] + _random_ids(90, seed=4)]
    examples = [Example("", (TokenSequence.of(row, [0.0] + [1.0] * (len(row) - 1)),)) for row in rows]
    total = CrossEntropy().sums(scorer, tree_batch(examples))["loss"]
    total.backward()  # before it is divided, so that nothing underflows in fp16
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
