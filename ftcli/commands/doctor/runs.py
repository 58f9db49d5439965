"""Holds the checks that are short, real runs: each precision, trainer and engine, and saving and exporting."""

import json
import math
import shutil
import subprocess
from importlib.util import find_spec
from typing import Any

import torch
from safetensors.torch import load_file

from ftcli.commands.doctor import stock
from ftcli.commands.doctor.checks import SkippedError, require
from ftcli.commands.doctor.sandbox import Sandbox, Watch
from ftcli.commands.export.exporting import export_model
from ftcli.commands.export.options import Options
from ftcli.commands.saved_run import open_saved_run
from ftcli.commands.train import Outcome
from ftcli.engines.launch import train_command
from ftcli.forward.tolerances import relative_error
from ftcli.generation.vllm import HALF_PRECISION_GAP
from ftcli.model.precision import DTYPES, has_bf16, has_fp8
from ftcli.recipe.trainers import Precision

ANSWERS = [
    {"prompt": f"Count on from {start}.", "completion": " ".join(str(start + i) for i in range(1, 3 + start))}
    for start in range(8)
]
_PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "I would rather not."} for row in ANSWERS]
_LABELLED = [row | {"label": index % 2 == 0} for index, row in enumerate(ANSWERS)]
_ROWS: dict[str, list[dict[str, Any]]] = {"dpo": _PAIRS, "reward": _PAIRS, "kto": _LABELLED}
_REWARD = "def mean_id(completion_ids, **_):\n    return [sum(ids) / len(ids) for ids in completion_ids]\n"
# The first step's loss, while the policy is its own reference, and a new reward head gives about zero.
_FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5, "reward": math.log(2)}
_WITHOUT_COMPILING = {"attention": "sdpa"}


def precision(sandbox: Sandbox, name: str) -> str:
    """Checks a precision: a matrix product against fp64, and a full training step against the stock model."""
    chosen = Precision(name)
    if chosen == Precision.BF16 and sandbox.device.type == "cuda" and not has_bf16(sandbox.device):
        raise SkippedError("This GPU has no bf16, so trainer.precision: auto chooses fp16.")
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).to(DTYPES[chosen])
    error = relative_error(left.to(sandbox.device) @ right.to(sandbox.device), left.double() @ right.double())
    require(error <= max(1e-5, torch.finfo(left.dtype).eps), f"A matrix product in {name} is off by {error:.0e}.")
    outcome = trained(sandbox, trainer={"precision": name, "max_steps": 1}, engine=_WITHOUT_COMPILING)
    return first_step_against_stock(sandbox, outcome, chosen)


def fp8(sandbox: Sandbox) -> str:
    """Checks a full training step in FP8, compiled as by default, against the stock model."""
    if not has_fp8(sandbox.device):
        raise SkippedError("It is for NVIDIA GPUs from the L4 and the H100 on.")
    outcome = trained(sandbox, trainer={"precision": Precision.FP8, "max_steps": 1})
    return first_step_against_stock(sandbox, outcome, Precision.FP8)


def trainer(sandbox: Sandbox, name: str) -> str:
    """Checks a trainer with two steps of LoRA on the tiny model.

    The trainer that the user's recipe names gets that recipe's model, adapter, quantisation and optimizer.
    """
    sampling = {"sampling": {"max_new_tokens": 8}}
    options: dict[str, Any] = {"type": name}
    if name == "gkd":
        options |= {"teacher": sandbox.tiny_model(seed=1), "on_policy": 1, **sampling}
    if name == "grpo":
        options |= {"rewards": [_reward(sandbox)], "group_size": 4, "beta": 0.1, **sampling}
    sections: dict[str, Any] = {"adapter": {"type": "lora"}}
    if sandbox.recipe and sandbox.recipe.trainer.type == name:
        sections = {
            "base_model": sandbox.users_model() | {"quantization": sandbox.recipe.base_model.quantization},
            "adapter": sandbox.recipe.adapter and sandbox.lora.model_dump(mode="json"),
            "optimizer": {"type": sandbox.recipe.optimizer.type},
        }
    outcome = trained(sandbox, _ROWS.get(name, ANSWERS), trainer=options, **sections)
    first = outcome.history.steps[0]["loss"]
    if name in _FIRST_LOSS:
        require(abs(first - _FIRST_LOSS[name]) < 0.05, f"The first loss is {first:.3f}, not {_FIRST_LOSS[name]:.3f}.")
    return losses(outcome)


def _reward(sandbox: Sandbox) -> str:
    """Writes a reward function that needs no data, and returns its name for a recipe."""
    (sandbox.folder / "reward.py").write_text(_REWARD, encoding="utf-8")
    return f"{sandbox.folder}/reward.py:mean_id"


def vllm(sandbox: Sandbox, weights: str) -> str:
    """Checks grpo through a vLLM server on the last GPU, with `weights` as "lora" or "full".

    The run itself checks that each update arrives.
    """
    if not shutil.which("vllm"):
        raise SkippedError("The vllm command is not on PATH.")
    server = {"engine": "vllm", "gpus": [max(0, torch.cuda.device_count() - 1)]}
    sampling = server | {"server_arguments": ["--gpu-memory-utilization=0.3", "--enforce-eager"]}
    options = {"type": "grpo", "rewards": [_reward(sandbox)], "group_size": 4, "max_steps": 3}
    outcome = trained(
        sandbox,
        trainer=options | {"sampling": sampling | {"max_new_tokens": 8, "temperature": 0.8}},
        adapter={"type": "lora"} if weights == "lora" else None,
        optimizer={"learning_rate": 1e-3},
    )
    gap = max(line["sampler_gap"] for line in outcome.history.steps)
    detail = f"over three steps, its samples' log-probabilities differ from the trainer's by at most {gap:.0e} a token"
    require(gap <= HALF_PRECISION_GAP, f"The server was sent each update, but {detail}.")
    return detail


def muon_clip(sandbox: Sandbox) -> str:
    """Checks that a step with MuonClip lowers the largest attention logit."""
    outcome = trained(sandbox, optimizer={"type": "muon_clip", "tau": 1, "learning_rate": 1e-3})
    before, after = (line["max_attention_logit"] for line in outcome.history.steps)
    require(after < before, f"The largest attention logit went from {before:.2f} to {after:.2f}, above a tau of 1.")
    return f"{losses(outcome)}; the largest attention logit from {before:.2f} to {after:.2f}"


def save_and_resume(sandbox: Sandbox) -> str:
    """Checks that a run which is stopped and resumed ends with the weights of an unbroken run."""
    sections = {"adapter": {"type": "lora"}, "trainer": {"max_steps": 3}}
    unbroken = sandbox.train(sandbox.write_recipe(ANSWERS, "unbroken", **sections))
    recipe = sandbox.write_recipe(ANSWERS, "resumed", **sections)
    stopped = sandbox.train(recipe, Watch(stop_after=1)).folder.checkpoints.steps()
    has_run_ahead = sandbox.device.type == "cuda" and stopped == [2]  # a GPU may have been given step 2 by then
    require(stopped == [1] or has_run_ahead, "No checkpoint was saved.")
    found = _lora_b(sandbox.train(recipe))
    expected = _lora_b(unbroken)
    error = relative_error(found, expected)
    detail = f"the resumed run's adapter differs from an unbroken run's by {error:.0e}"
    require(error <= stock.tolerance(sandbox.precision), f"After three steps, {detail}.")
    return detail


def _lora_b(outcome: Outcome) -> torch.Tensor:
    """Returns a finished run's LoRA B matrices as one vector. They start at zero, so they show only training."""
    weights = load_file(outcome.folder.model / "adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])


def export(sandbox: Sandbox) -> str:
    """Checks `export`, which itself compares the merged model, as stock transformers loads it, with the run's."""
    folder = trained(sandbox, adapter={"type": "lora"}, optimizer={"learning_rate": 1e-3}).folder
    exported = export_model(open_saved_run(folder.path), folder.export, Options(dtype="fp32"), False, Watch())
    return f"the merged model's logits differ from the run's by {exported['difference']:.0e}"


def engine(sandbox: Sandbox, name: str) -> str:
    """Checks an engine by running `ftcli train` on all the GPUs, and comparing its loss with one process of ddp."""
    if name == "deepspeed":
        require_extra("deepspeed")
    if sandbox.device.type == "mps":
        raise SkippedError("MPS has no collectives.")
    options = {"precision": sandbox.precision}
    if sandbox.precision == Precision.FP16:
        options["precision"] = Precision.FP32
    expected = trained(sandbox, trainer=options, engine=_WITHOUT_COMPILING).history.steps[-1]["loss"]
    recipe = sandbox.write_recipe(ANSWERS, name, trainer=options, engine={"type": name, **_WITHOUT_COMPILING})
    command = train_command([str(recipe)])
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    result = json.loads(done.stdout or "{}")
    require("loss" in result, result.get("error", f"Training ended with status {done.returncode}.").partition("\n")[0])
    error = relative_error(result["loss"], expected)
    require(error <= stock.tolerance(options["precision"]) / 10, f"The second loss differs from ddp's by {error:.0e}.")
    ranks = json.loads((recipe.parent / name / "run.json").read_bytes())["world_size"]
    return f"on {ranks} x {sandbox.device.type}, the second step's loss differs from ddp's by {error:.0e}"


def trained(sandbox: Sandbox, rows: list[dict[str, Any]] = ANSWERS, **sections: Any) -> Outcome:
    """Trains on the rows, and fails the check if a step had no gradient or the tiny model left the fast path."""
    watch = Watch()
    outcome = sandbox.train(sandbox.write_recipe(rows, **sections), watch)
    require(all(line["grad_norm"] > 0 for line in outcome.history.steps), "A step had no gradient.")
    if outcome.state.recipe["base_model"]["name"] == sandbox.tiny_model()["name"]:
        fallbacks = [text for text in watch.warnings if text.startswith("Running on") or "Going on without" in text]
        require(not fallbacks, f"It left the fast path. {' '.join(fallbacks)}.")
    return outcome


def first_step_against_stock(sandbox: Sandbox, outcome: Outcome, chosen: Precision) -> str:
    """Compares the first step of a full fine-tune of the tiny model with the stock model, and says how near it is."""
    model = stock.stock_model(sandbox.tiny_model())
    step = outcome.history.steps[0]
    expected = stock.cross_entropy(model, list(outcome.data.preview))
    expected.backward()
    loss = relative_error(step["loss"], expected)
    norm = relative_error(step["grad_norm"], stock.flat_gradient(model).norm())
    detail = f"a step's loss differs from the stock model's on the CPU by {loss:.0e}, its gradient's norm by {norm:.0e}"
    require(loss <= stock.tolerance(chosen) / 10 and norm <= stock.tolerance(chosen), f"In {chosen}, {detail}.")
    return detail


def losses(outcome: Outcome) -> str:
    """Returns the words that report a run of two steps."""
    return "two steps, with losses " + " and ".join(f"{line['loss']:z.3f}" for line in outcome.history.steps)


def require_extra(name: str) -> None:
    """Skips the check unless the package of this extra is installed."""
    if find_spec(name.replace("-", "_")) is None:
        raise SkippedError(f"{name} is not installed. It comes with pip install 'ftcli[{name}]'.")
