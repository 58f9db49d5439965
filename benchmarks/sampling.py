"""Times 8 samples of each of 4 GSM8K prompts, by ftcli's sampler and by transformers' generate, in turn.

Usage: python benchmarks/sampling.py GSM8K_TRAIN_JSONL [ROUNDS]
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks
from ftcli.forward import scorer
from ftcli.generation.episodes import one_turn_episodes
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Prompt, SamplingParams
from ftcli.recipe.sampling import Sampling
from ftcli.training.runner import ModelRunner

MODEL, GROUP, MOST = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, Sampling().max_new_tokens


def with_ftcli(model: Any, tokenizer: Any, chats: list[Any], seed: int) -> int:
    root = scorer.Scorer(model, torch.device("cpu"), torch.float32)
    root.optimizations.use({"prefix_tree", "cascade", "chunked_head", "kv_cache"})
    rows = enumerate(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
    prompts = [Prompt(np.array(ids, np.int32), [(seed, row, i) for i in range(GROUP)], MOST) for row, ids in rows]
    runner = ModelRunner(root, root, Ranks(root.device), False, Packer("tree", 2048))
    params = SamplingParams(Sampling(), [tokenizer.eos_token_id])
    samples = LocalGenerator(runner).submit(one_turn_episodes(prompts), params)()
    root.stock_model()
    return sum(len(sample.ids) for sample in samples)


def with_generate(model: Any, tokenizer: Any, chats: list[Any], seed: int) -> int:
    torch.manual_seed(seed)
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": MOST}
    samples = model.generate(**inputs, **settings, num_return_sequences=GROUP)[:, inputs["input_ids"].shape[1] :]
    return sum(
        row.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in row else len(row) for row in samples.tolist()
    )


def main(data: Path, rounds: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in data.read_text().splitlines()[:4]]
    for seed in range(rounds):
        for name, sample in (("ftcli", with_ftcli), ("generate", with_generate)):
            started = time.perf_counter()
            tokens = sample(model, tokenizer, chats, seed)
            seconds = time.perf_counter() - started
            print(f"{name}: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:.1f} a second", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1)
