"""Times a LoRA step on a deep, thin model, in ftcli and in a plain transformers and peft loop.

python -m benchmarks.host_time [--layers 16 36] [--rows 1] [--precision fp32]

The model is so thin that the arithmetic takes next to no time. What is left is Python and torch's dispatch, which a
GPU waits for whenever its kernels are short. The two loops take their steps in turn, in one process.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from ftcli.build.runner import verified_scorer
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer
from ftcli.engines.base import Setup
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks
from ftcli.model.precision import DTYPES
from ftcli.optim.optimizers import build_optimizer
from ftcli.recipe.optimizers import AdamW
from ftcli.recipe.trainers import Precision
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.runner import ModelRunner
from ftcli.training.step import LossScale, Stepper
from ftcli.training.trainer import Term

_TOKENS = 16  # in all the rows together, unless that leaves fewer than two for each
_VOCABULARY = 64
_LEARNING_RATE = 1e-4
_WARM_STEPS = 5
Step = Callable[[], float]  # takes a step, and returns its loss


def thin_model(layers: int, dtype: torch.dtype) -> Any:
    """Returns a Llama of width 32, with a LoRA adapter on all its linear layers."""
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": _VOCABULARY}
    config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    return model


def ftcli_step(model: Any, rows: Any, dtype: torch.dtype) -> Step:
    """Returns ftcli's whole step: packing, the passes, clipping, AdamW and the metrics."""
    scorer, _ = verified_scorer(model, dtype, list(range(10, 34)))
    ranks = Ranks(scorer.device)
    engine = DdpEngine(Setup(scorer, ranks, partial(build_optimizer, AdamW()), max_grad_norm=1.0))
    runner = ModelRunner(scorer, engine.score, ranks, False, Packer.using(scorer.optimizations.names, 8192))
    stepper = Stepper(engine, runner, 0, LossScale(enabled=False))
    examples = [Example("", (TokenSequence.of(row, [0.0] + [1.0] * (len(row) - 1)),)) for row in rows]
    steps = count(1)
    return lambda: stepper.train(next(steps), [Term(CrossEntropy(), examples)], _LEARNING_RATE)["loss"]


def plain_step(model: Any, rows: Any, dtype: torch.dtype) -> Step:
    """Returns a step as a tutorial has it: the model's own loss, autocast, clipping and fused AdamW."""
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, weight_decay=0, fused=True)

    def step() -> float:
        ids = torch.tensor(rows)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def compare(layers: int, rows: int, dtype: torch.dtype, steps: int) -> str:
    """Times both loops, and returns a row of the table."""
    ids = np.random.RandomState(0).randint(_VOCABULARY, size=(rows, max(2, _TOKENS // rows)))
    ids[:, 0] = range(rows)  # so that the rows share nothing
    model = thin_model(layers, dtype)
    loops = [ftcli_step(copy.deepcopy(model), ids, dtype), plain_step(model, ids, dtype)]
    seconds: list[list[float]] = [[], []]
    for _ in range(_WARM_STEPS + steps):
        losses = []
        for step, taken in zip(loops, seconds, strict=True):
            started = time.perf_counter()
            losses.append(step())
            taken.append(time.perf_counter() - started)
        assert math.isclose(losses[0], losses[1], rel_tol=0.02), f"the two loops train differently: {losses}"
    ours, plain = (1000 * median(taken[_WARM_STEPS:]) for taken in seconds)
    return f"| {layers} | {rows} | {ours:.1f} | {plain:.1f} | {ours / plain:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[16, 36])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--precision", type=Precision, default=Precision.FP32)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Layers | Rows | ftcli, ms | Plain loop, ms | Ratio |\n|---|---|---|---|---|")
    for layers in options.layers:
        for rows in options.rows:
            print(compare(layers, rows, DTYPES[options.precision], options.steps))


if __name__ == "__main__":
    main()
