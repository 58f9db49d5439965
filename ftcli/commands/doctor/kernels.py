"""Checks of the table of optimizations: each must pass the self-check, and then match fp32 on larger inputs."""

from typing import Any

import numpy as np
import torch

from ftcli.build.runner import describe, verified_scorer
from ftcli.commands.doctor import stock
from ftcli.commands.doctor.checks import SkippedError, require
from ftcli.commands.doctor.random_models import SMALL_VOCABULARY
from ftcli.commands.doctor.sandbox import Sandbox
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks
from ftcli.forward.attention import flex
from ftcli.forward.attention.plan import GPU_KERNELS
from ftcli.forward.scorer import Scorer
from ftcli.forward.tolerances import relative_error
from ftcli.forward.verify import VerifyReport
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
    """Checks the prefix tree with torch's attention kernels, and the fused layers."""
    scorer, report = _verified(sandbox)
    _require_or_skip(sandbox, report, "prefix_tree")
    warnings = [message for name, message in report.faults.items() if message in report.warnings and name != "liger"]
    require(sandbox.recipe or not warnings, f"The self-check chose {describe(report)}.")
    _use_alone(scorer)
    return _against_stock(sandbox, scorer)


def flex_attention(sandbox: Sandbox) -> str:
    """Checks the prefix tree with FlexAttention's compiled kernel."""
    if not flex.suits(sandbox.device):
        raise SkippedError("It is for NVIDIA GPUs from Ampere on. This device uses another attention kernel.")
    if sandbox.recipe and sandbox.recipe.engine.attention != "auto":
        raise SkippedError("The recipe's engine.attention turns it off.")
    scorer, report = _verified(sandbox, allows_gpu_attention=True)
    if "flex" in report.blocked:
        _require_or_skip(sandbox, report, "flex")
    require("flex" in report.enabled, f"The self-check chose {describe(report)}.")
    _use_alone(scorer, "flex")
    return _against_stock(sandbox, scorer)


def gpu_path(sandbox: Sandbox, name: str) -> str:
    """Checks one of the optimizations for GPUs, without the others. `tree_attention` has the same rows without any."""
    if sandbox.device.type != "cuda":
        raise SkippedError("It is for NVIDIA GPUs.")
    allows_attention = flex.suits(sandbox.device) and not (sandbox.recipe and sandbox.recipe.engine.attention != "auto")
    scorer, report = _verified(sandbox, allows_gpu_attention=allows_attention and name != "liger", why_not_replay=None)
    if name in report.blocked:
        raise SkippedError(f"It is off, since {report.blocked[name]}.")
    _require_or_skip(sandbox, report, name)
    # A graph needs a kernel that reads the tree from tables.
    _use_alone(scorer, name, *(GPU_KERNELS if name == "training_graphs" else ()))
    # With a row to each pass, cuDNN takes them. A graph is recorded in the first round, and replayed in the second.
    budget = {"cudnn": 1, "training_graphs": 420}.get(name, 2048)
    for _ in range(2):
        scorer.zero_grad()
        result = _against_stock(sandbox, scorer, budget)
    require(name in scorer.optimizations, "It failed on a longer batch.")
    return result


def _use_alone(scorer: Scorer, *names: str) -> None:
    """Switches off the optimizations for GPUs, except these."""
    others = {*GPU_KERNELS, "liger", "training_graphs"} - set(names)
    scorer.optimizations.use(scorer.optimizations.names - others, is_verified=True)


def shared_prefix(sandbox: Sandbox) -> str:
    """Checks a prefix whose keys and values are kept from one micro-batch to the next."""
    scorer, report = _verified(sandbox)
    _require_or_skip(sandbox, report, "prefix_cache")
    return _against_stock(sandbox, scorer, budget=300, unscored=260)


def compiled_layers(sandbox: Sandbox) -> str:
    """Checks the compiled layers and loss, and on a GPU the compiled steps of decoding."""
    setting = sandbox.recipe.engine.compile if sandbox.recipe else "auto"
    if not setting or (setting == "auto" and sandbox.device.type != "cuda"):
        raise SkippedError("engine.compile is off here.")
    scorer, report = _verified(sandbox, allows_compiling=True)
    for name in ("compile", "compiled_decoding"):
        require(name not in report.faults, f"{report.faults.get(name)}.")
    result = _against_stock(sandbox, scorer)
    require("compile" in scorer.optimizations, "Compiling failed on a longer batch.")
    if "compiled_decoding" in report.enabled:
        result += f"; {_sampled_against_stock(sandbox, scorer)}"
    return result


def cuda_graphs(sandbox: Sandbox) -> str:
    """Checks that steps of decoding can be recorded and replayed. `sampler` compares what they draw."""
    if sandbox.device.type != "cuda":
        raise SkippedError("They are for NVIDIA GPUs.")
    _require_or_skip(sandbox, _verified(sandbox)[1], "cuda_graphs")
    return "a replayed step gives the stock model's scores"


def sampler(sandbox: Sandbox) -> str:
    """Checks that each drawn token has the log-probability that the stock model gives it."""
    return _sampled_against_stock(sandbox, _verified(sandbox)[0])


def _verified(sandbox: Sandbox, **allowed: Any) -> tuple[Scorer, VerifyReport]:
    dtype = DTYPES[sandbox.precision]
    model = load_model(open_base(BaseModel(**sandbox.users_model())), dtype, sandbox.device)
    return verified_scorer(_with_adapter(sandbox, model), dtype, _random_ids(24, seed=0), **allowed)


def _require_or_skip(sandbox: Sandbox, report: VerifyReport, name: str) -> None:
    """Fails the check unless the optimization is on. A user's model need not suit it, so then the check is skipped."""
    reason = f"{name} is off: {report.faults.get(name) or report.blocked.get(name)}."
    if sandbox.recipe and name not in report.enabled:
        raise SkippedError(f"For this model, {reason}")
    require(name in report.enabled, reason)


def _with_adapter(sandbox: Sandbox, model: Any) -> Any:
    """Gives the model an adapter that is not zero, and always the same."""
    torch.manual_seed(0)
    add_lora(model, open_base(BaseModel(**sandbox.users_model())), sandbox.lora, [])
    for matrix, value in stand_ins_for_zeros(model):
        matrix.detach().copy_(value)
    return model.eval()


def _runner(scorer: Scorer, budget: int) -> ModelRunner:
    return ModelRunner(scorer, scorer, Ranks(scorer.device), False, Packer.using(scorer.optimizations.names, budget))


def _sampled_against_stock(sandbox: Sandbox, scorer: Scorer) -> str:
    runner = _runner(scorer, budget=20)  # so small that some groups wait for the rows that others free
    shared = _random_ids(30, seed=0)
    rows = [shared + _random_ids(length, seed=length) for length in (1, 5, 9, 12, 14, 40)]
    prompts = [Prompt(np.array(ids, np.int32), [(len(ids), member) for member in range(4)], 16) for ids in rows]
    stop_ids = range(0, SMALL_VOCABULARY, 16)  # so many that the rows end unevenly
    params = SamplingParams(Sampling(max_new_tokens=16), stop_ids)
    samples = LocalGenerator(runner).submit(one_turn_episodes(prompts), params)()

    model = _with_adapter(sandbox, stock.stock_model(sandbox.users_model(), sandbox.device))
    prompt_ids = [prompt.ids.tolist() for prompt in prompts for _ in prompt.seeds]
    with torch.no_grad():
        pairs = zip(prompt_ids, samples, strict=True)
        expected = torch.cat([stock.log_probs(model, ids + sample.ids)[len(ids) - 1 :] for ids, sample in pairs])
    error = relative_error([value for sample in samples for value in sample.log_probs], expected)
    result = f"{len(expected)} tokens' log-probabilities differ from the stock model's by {error:.0e}"
    require(error <= stock.tolerance(sandbox.precision) / 5, f"{result}.")
    return result if "kv_cache" in scorer.optimizations else f"{result}, through transformers' generate"


def _against_stock(sandbox: Sandbox, scorer: Scorer, budget: int = 2048, unscored: int = 1) -> str:
    """Compares the loss and gradient on a tree that spans several of a kernel's blocks, unlike the probe's."""
    trunk = _random_ids(270, seed=1)
    rows = [trunk + _random_ids(140, seed=2), trunk + _random_ids(5, seed=3), trunk[:20] + _random_ids(90, seed=4)]
    examples = []
    for row in rows:
        is_scored = np.arange(len(row)) >= min(unscored, len(row) - 1)
        examples.append(Example("", (TokenSequence.of(row, is_scored.tolist()),)))
    total = torch.zeros((), device=scorer.device)
    for batch, *_ in _runner(scorer, budget).micro_batches(examples):
        loss = CrossEntropy().sums(scorer, batch)["loss"]
        loss.backward()  # undivided, so that nothing underflows in fp16
        total += loss.detach()
    count = CrossEntropy().count(examples)

    model = _with_adapter(sandbox, stock.stock_model(sandbox.users_model(), sandbox.device))
    expected = stock.cross_entropy(model, examples)
    expected.backward()
    loss_error = relative_error(total / count, expected)
    gradient_error = relative_error(stock.flat_gradient(scorer) / count, stock.flat_gradient(model))
    result = f"{scorer.config.model_type} in {sandbox.precision}: the loss differs from the stock fp32 one by "
    result += f"{loss_error:.0e}, the gradient by {gradient_error:.0e}"
    tolerance = stock.tolerance(sandbox.precision)
    require(loss_error <= tolerance / 10 and gradient_error <= tolerance, f"{result}.")
    return result


def _random_ids(count: int, seed: int) -> list[int]:
    return list(np.random.RandomState(seed).randint(3, SMALL_VOCABULARY, count).tolist())
