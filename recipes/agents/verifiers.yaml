# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains on a task of the verifiers library, which uv installs in a separate Python environment. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: ../sampling/sums.csv
trainer:
  type: grpo
  agent:
    command: uv run --quiet with_verifiers.py
    at_once: 8  # each rollout is a Python process, and has a second process for the harness
  batch_size: 2
  group_size: 4
  max_steps: 10
  sampling: {max_new_tokens: 24}
optimizer:
  learning_rate: 3e-4  # higher than usual, because the run is short
