"""Random models that need no download, the work that a model must do, and the rate at which this machine can."""

import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.versus_trl.job import Job, Result

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"tiny": (64, 128, 2, 4, 2), "1b": (2048, 8192, 16, 32, 8)}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_random(size: str, texts: list[str], folder: Path, seed: int) -> str:
    """A Llama, with a tokenizer that is trained on `texts`."""
    backend, vocabulary = Tokenizer(models.BPE()), 49152 if size == "1b" else 4096
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    options: dict[str, Any] = {"special_tokens": specials, "initial_alphabet": alphabet, "show_progress": False}
    backend.train(texts, trainers.BpeTrainer(vocab_size=vocabulary, **options))
    tokens = {"eos_token": specials[2], "pad_token": specials[0], "chat_template": _CHATML}
    PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    settings: dict[str, Any] = dict(zip(_NAMES, SIZES[size], strict=True))
    config = AutoConfig.for_model("llama", vocab_size=vocabulary, eos_token_id=2, tie_word_embeddings=True, **settings)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def _multiplications(name: str) -> tuple[int, int]:
    """For one token: in the layers' linear maps, and in the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    return sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2), model.lm_head.weight.numel()


def operations(job: Job, result: Result) -> float:
    """The least that ftcli's tokens need, without attention or LoRA."""

    def forward(name: str) -> float:
        layers, head = _multiplications(name)
        return 2 * (layers * result.computed_tokens + head * result.scored_tokens * (job.trainer != "reward"))

    passes = (2 if job.adapter else 3) + (job.trainer == "dpo")
    return passes * forward(job.model) + (forward(job.teacher) if job.trainer == "gkd" else 0)


def matrix_rates(precision: str) -> list[float]:
    """Operations a second in each of the large products that two seconds allow, after one to warm up."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size, times = 8192 if device == "cuda" else 2048, list[float]()
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    product = torch.empty_like(matrix)
    while sum(times[1:]) < 2:
        started = time.perf_counter()
        float(torch.mm(matrix, matrix, out=product)[0, 0])
        times.append(time.perf_counter() - started)
    return [2 * size**3 / seconds for seconds in times[1:]]
