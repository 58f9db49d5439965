"""Prints the demo model's answers before and after tuning, using only stock transformers and peft."""

import sys
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
from transformers.utils import logging

# None of these is in commands.csv.
REQUESTS = ["Turn off the cellar lights", "Would you open the office blinds?", "It's freezing in the garage"]


def answers(model: Any, tokenizer: Any) -> list[str]:
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=30, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [" ".join(text.split()) for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)]


def main(folder: str) -> None:
    logging.disable_progress_bar()
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    with model.disable_adapter():
        untuned = answers(model, tokenizer)
    for request, before, after in zip(REQUESTS, untuned, answers(model, tokenizer), strict=True):
        print(f"\n{request}\n  before: {before}\n  after:  {after}")


if __name__ == "__main__":
    main(sys.argv[1])
