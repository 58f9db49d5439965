# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains an 8B model with QLoRA on one 24 GB GPU. It needs the bitsandbytes extra.
# This recipe passes ftcli validate, but has NOT BEEN RUN.
base_model: {name: Qwen/Qwen3-8B, quantization: nf4}
adapter: {type: lora, r: 16}
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft, limit: 20000}
  eval: {path: HuggingFaceH4/ultrachat_200k, split: test_sft, limit: 300}
preprocessing:
  global_max_sequence_length: 4096
  chat_template_args: {enable_thinking: false}
trainer:
  batch_size: 16
  eval_every: 250
