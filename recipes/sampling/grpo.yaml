# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Rewards a small model for getting sums right. The data is synthetic. The reward needs the math extra.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: sums.csv
  eval: 200
trainer:
  type: grpo
  rewards: [math]
  batch_size: 4
  max_steps: 30
  eval_every: 10
  sampling: {max_new_tokens: 24}
optimizer:
  learning_rate: 3e-4  # higher than usual, because the run is short
