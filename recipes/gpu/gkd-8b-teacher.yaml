# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Distils an 8B model into a 1.7B model on one 80 GB GPU.
# This recipe passes ftcli validate, but has NOT BEEN RUN.
base_model: Qwen/Qwen3-1.7B
data:
  train: {path: HuggingFaceH4/no_robots, split: train}
  eval: {path: HuggingFaceH4/no_robots, split: test, limit: 200}
preprocessing:
  global_max_sequence_length: 2048
  chat_template_args: {enable_thinking: false}
trainer:
  type: gkd
  teacher: Qwen/Qwen3-8B
  batch_size: 64
  eval_every: 50
  sampling: {max_new_tokens: 512}
