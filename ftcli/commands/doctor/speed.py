"""Times LoRA fine-tuning by ftcli and by a plain transformers and peft loop, on the same random model and rows.

The rows have uneven lengths, and share only the template's first tokens, so the prefix tree saves next to nothing.
Both tools are credited with the same tokens and arithmetic: those of the rows, without padding.
"""

import gc
import resource
import string
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from ftcli.commands.doctor import random_models
from ftcli.commands.doctor.sandbox import Sandbox, Watch
from ftcli.memory.device import device_capacity
from ftcli.model.precision import DTYPES
from ftcli.recipe.schema import Ddp
from ftcli.results import Speed
from ftcli.training.speed import ForwardCost, matrix_rate

_WARM_STEPS = 2  # which are not timed
_LEARNING_RATE = 2e-4
_LEAST_FOR_1B = 11e9  # bytes of a GPU
_PLAIN_ROW_BYTES = 4.5e9  # of a GPU, for each row in the plain loop's micro-batch
_IGNORED = -100  # transformers' label for a token that is not scored


@dataclass(frozen=True)
class _Work:
    """Holds the model and the rows that both tools train on. The plain loop takes the rows as ids and labels."""

    config: Any
    model: dict[str, Any]  # as a recipe names it
    batch_size: int
    rows: list[dict[str, str]]
    ids: list[list[int]]
    labels: list[list[int]]

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size


def with_ftcli(sandbox: Sandbox) -> str:
    """Times a short LoRA run of ftcli."""
    work = _work(sandbox)
    watch = Watch()
    recipe = sandbox.write_recipe(
        work.rows,
        base_model=work.model,
        adapter={"type": "lora"},
        trainer={"batch_size": work.batch_size, "max_steps": work.steps},
        optimizer={"learning_rate": _LEARNING_RATE},
        engine=_engine(sandbox),
    )
    outcome = sandbox.train(recipe, watch)
    speed = _speed(sandbox, work, outcome.history.steps, outcome.state.memory["total"])
    sandbox.figures["ftcli"] = speed
    race = outcome.state.race.seconds if outcome.state.race else {}
    timings = [f"a pass of {label} takes {1000 * seconds:.1f} ms" for label, seconds in race.items()]
    return "; ".join([_described(speed), *timings, *watch.warnings])


def _engine(sandbox: Sandbox) -> dict[str, Any]:
    """Returns the recipe's attention and compile settings, with `auto` compiling as a long run would."""
    engine = sandbox.recipe.engine if sandbox.recipe else Ddp()
    compiles = engine.compile
    if compiles == "auto":
        compiles = sandbox.device.type == "cuda" and engine.attention == "auto"
    return {"attention": engine.attention, "compile": compiles}


def with_plain_loop(sandbox: Sandbox) -> str:
    """Times a loop as a tutorial has it: padded rows, the model's own loss, autocast and fused AdamW.

    It has the benefit of ftcli's settings for the allocator and for cuDNN.
    """
    work = _work(sandbox)
    device = sandbox.device
    dtype = DTYPES[sandbox.precision]
    trusted = work.model["trust_remote_code"]
    model: Any = AutoModelForCausalLM.from_pretrained(work.model["name"], dtype=dtype, trust_remote_code=trusted)
    model = get_peft_model(model.to(device), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, weight_decay=0, fused=device.type != "mps")
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    size = 4  # rows in a micro-batch
    if device.type == "cuda":
        size = int(np.clip(device_capacity(device) // _PLAIN_ROW_BYTES, 1, 16))

    steps = []
    for first in range(0, len(work.rows), work.batch_size):
        started = time.perf_counter()
        end = first + work.batch_size
        scored = sum(label != _IGNORED for labels in work.labels[first:end] for label in labels)
        total = torch.zeros((), device=device)
        for start in range(first, end, size):
            rows = slice(start, min(start + size, end))
            ids = _padded(work.ids[rows], 0).to(device)
            labels = _padded(work.labels[rows], _IGNORED).to(device)
            inputs = {"input_ids": ids, "attention_mask": ids != 0, "labels": labels, "num_items_in_batch": scored}
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(**inputs, use_cache=False).loss
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        steps.append({"loss": total.item(), "seconds": time.perf_counter() - started})
    speed = _speed(sandbox, work, steps, estimate=None)
    sandbox.figures["plain"] = speed
    return f"{_described(speed)}; {size} rows at a time"


def _work(sandbox: Sandbox) -> _Work:
    """Makes the random model and the random rows, which are the same for both tools."""
    on_gpu = sandbox.device.type == "cuda"
    if sandbox.recipe:
        config = random_models.cut_down(sandbox.recipe.base_model)
    elif on_gpu and device_capacity(sandbox.device) > _LEAST_FOR_1B:
        config = random_models.llama("1b")
    else:
        config = random_models.llama("30m")
    model = sandbox.model("speed", config)
    gc.collect()
    if on_gpu:  # making the model is no part of the run
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    steps, batch_size, longest = (10, 32, 480) if on_gpu else (5, 4, 120)
    rng = np.random.RandomState(0)
    letters = list(string.ascii_letters)

    def text(limit: int) -> str:
        return "".join(rng.choice(letters, rng.randint(limit // 8, limit)))  # a letter is a token

    rows = [{"prompt": text(longest // 2), "completion": text(longest)} for _ in range(steps * batch_size)]
    tokenizer = random_models.byte_tokenizer()
    ids = []
    labels = []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        ids.append(prompt + answer)
        labels.append([_IGNORED] * len(prompt) + answer)
    return _Work(config, model, batch_size, rows, ids, labels)


def _padded(rows: list[list[int]], padding: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding)


def _speed(sandbox: Sandbox, work: _Work, steps: list[dict[str, Any]], estimate: int | None) -> Speed:
    """Returns a run's speed and memory, leaving out its first steps, beside the device's rate of matrix products."""
    peak = peak_memory(sandbox.device)
    timed = slice(_WARM_STEPS * work.batch_size, None)
    tokens = sum(map(len, work.ids[timed]))
    scored = sum(label != _IGNORED for labels in work.labels[timed] for label in labels)
    seconds = sum(step["seconds"] for step in steps[_WARM_STEPS:])
    trusted = work.model["trust_remote_code"]
    skeleton = random_models.skeleton(work.config, trusted)
    operations = 2 * ForwardCost.of(skeleton).operations(tokens, scored)  # with LoRA, backward costs as much
    rate = matrix_rate(sandbox.device, DTYPES[sandbox.precision])
    return {
        "model": work.config.model_type,
        "parameters": skeleton.num_parameters(),
        "precision": str(sandbox.precision),
        "tokens_per_second": tokens / seconds,
        "matrix_rate": rate,
        "matrix_share": operations / seconds / rate,
        "peak_bytes": peak,
        "estimated_bytes": estimate,
        "first_loss": steps[0]["loss"],
    }


def _described(speed: Speed) -> str:
    return f"{speed['tokens_per_second']:,.0f} tokens/s, from a first loss of {speed['first_loss']:.3f}"


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that torch has reserved on a GPU, or for a CPU the process's peak resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":  # which keeps what it has taken
        return torch.mps.driver_allocated_memory()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here getrusage would count what the parent held when it started this process.
    return 1024 * int(Path("/proc/self/status").read_text(encoding="ascii").partition("VmHWM:")[2].split()[0])
