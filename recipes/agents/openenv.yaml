# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains on an OpenEnv environment, whose client uv installs in a separate Python environment. First start its server:
#   uv run guessing_server.py 8765
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: games.jsonl  # the environment draws each task, so a row only names a game
trainer:
  type: grpo
  agent:
    command: uv run --quiet with_openenv.py http://127.0.0.1:8765
    at_once: 8  # each rollout is a Python process
  batch_size: 2
  group_size: 4
  max_steps: 10
  sampling: {max_new_tokens: 12}
optimizer:
  learning_rate: 3e-4  # higher than usual, because the run is short
