# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains every weight of an 8B model on eight 80 GB GPUs. It needs the deepspeed extra.
# This recipe passes ftcli validate, but has NOT BEEN RUN.
base_model: Qwen/Qwen3-8B-Base
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
  eval: {path: HuggingFaceH4/ultrachat_200k, split: test_sft, limit: 1000}
preprocessing:
  global_max_sequence_length: 4096
trainer:
  batch_size: 128
  eval_every: 200
  save_every: 1h
optimizer:
  learning_rate: 1e-5
engine: {type: deepspeed, zero_stage: 3}
