"""Compares grpo's corrections under a sampler that is deliberately coarse or stale, over three seeds.

    python -m benchmarks.off_policy [SAMPLER ...]

A random Llama of two layers learns from rewards alone to repeat three letters, backwards and then forwards. The reward
is the share of the six places that are right. Evaluation always samples from the policy itself, on held-out prompts.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from ftcli.commands.train import train_on_rank
from ftcli.engines.ranks import Ranks
from ftcli.generation.rollout import EVALUATION, Rollouts
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training.stopping import StopRequest

LETTERS = "abcdefgh"
STEPS = 300
SEEDS = (0, 1, 2)
LEVELS = 1  # a coarse weight is a whole multiple of its row's step, at most this many from zero
SAMPLERS = {"exact": [], "coarse": [], "stale": ["trainer.sampling.ahead=32"]}
METHODS = {
    "none": ["trainer.correction=none"],
    "truncate": ["trainer.correction=truncate"],
    "mask": ["trainer.correction=mask"],
    "centering": ["trainer.loss=score_centering"],
}
TEMPLATE = "{% for m in messages %}{{ m.content }} {{ '= ' if m.role == 'user' else '<end>' }}{% endfor %}"
REWARD = """
def right(prompts, completions, **_):
    wanted = (prompt.split()[::-1] + prompt.split() for prompt in prompts)
    return [sum(map(str.__eq__, letters, said.split())) / 6 for letters, said in zip(wanted, completions)]
"""


def write_task(folder: Path) -> Path:
    """Writes the model, the rows and the reward, and returns the recipe's path."""
    words = ["<end>", "<unknown>", "=", *LETTERS]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = LlamaConfig(vocab_size=len(words), eos_token_id=0, bos_token_id=None, initializer_range=0.1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    rows = (json.dumps({"prompt": " ".join(letters)}) for letters in product(LETTERS, repeat=3))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "reward.py").write_text(REWARD)
    trainer = {"type": "grpo", "rewards": ["reward.py:right"], "precision": "fp32", "batch_size": 8}
    recipe = {
        "base_model": "model",
        "data": {"train": "rows.jsonl", "eval": 100},
        "trainer": trainer | {"max_steps": STEPS, "eval_every": STEPS // 3, "sampling": {"max_new_tokens": 6}},
        "optimizer": {"learning_rate": 1e-3},
        "output_dir": "run",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@contextmanager
def coarse_sampler() -> Iterator[None]:
    """Has the training steps sample from the layers' matrices rounded to a few levels, as a quantised server would."""
    generate = Rollouts.generate

    def coarsely(self: Rollouts, generator: Any, request: Any, steps_taken: int = 0) -> Any:
        matrices = [weight for weight in generator.scorer.model.model.layers.parameters() if weight.ndim == 2]
        exact = {weight: weight.data for weight in matrices if request.step != EVALUATION}
        for weight, values in exact.items():
            step = 2 * values.abs().mean(1, keepdim=True) / LEVELS
            weight.data = (values / step).round().clamp(-LEVELS, LEVELS) * step
        try:
            return generate(self, generator, request, steps_taken)
        finally:
            for weight, values in exact.items():
                weight.data = values

    with patch.object(Rollouts, "generate", coarsely):
        yield


def train(recipe: Path, overrides: list[str]) -> tuple[list[float], float]:
    """Returns a run's evaluation rewards, and its mean gap between sampler and policy."""
    alone = Ranks(torch.device("cpu"))
    train_on_rank(load_recipe(recipe, overrides), Request(overwrite=True), alone, StopRequest(), Observer())
    lines = [json.loads(line) for line in recipe.with_name("run").joinpath("metrics.jsonl").read_text().splitlines()]
    gaps = [line["sampler_gap"] for line in lines if "sampler_gap" in line]
    return [line["reward"] for line in lines if line["split"] == "eval"], fmean(gaps)


def main(samplers: list[str]) -> None:
    """Prints a row of a table for each sampler and method."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_task(Path(folder))
        for sampler, method in product(samplers, METHODS):
            if sampler == "exact" and method != "none":  # they are all the same then
                continue
            with coarse_sampler() if sampler == "coarse" else nullcontext():
                runs = [train(recipe, [*SAMPLERS[sampler], *METHODS[method], f"trainer.seed={seed}"]) for seed in SEEDS]
            curve = " | ".join(f"{fmean(rewards):.2f}" for rewards in zip(*(run[0] for run in runs), strict=True))
            ends = ", ".join(f"{rewards[-1]:.2f}" for rewards, _ in runs)
            print(f"| {sampler} | {method} | {fmean(gap for _, gap in runs):.2f} | {curve} | {ends} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(SAMPLERS))
