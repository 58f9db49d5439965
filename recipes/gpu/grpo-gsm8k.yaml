# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Runs GRPO on grade-school maths on one 80 GB GPU. It needs the math extra.
# This recipe passes ftcli validate, but has NOT BEEN RUN.
base_model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, config: main}
  eval: {path: openai/gsm8k, config: main, limit: 300}
  system: Reason step by step, and put the final answer in \boxed{}.
trainer:
  type: grpo
  rewards: [math]
  batch_size: 32
  group_size: 8
  mask_cut_off: true
  eval_every: 25
  sampling: {max_new_tokens: 512}
optimizer:
  schedule: constant
  warmup: 5
