# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Runs GRPO like grpo.yaml, but the early steps mostly imitate the answers in the data (CHORD).
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: sums.csv
  eval: 200
trainer:
  type: grpo
  rewards: [math]
  chord: {peak: 0.9, valley: 0.05, decay: 10}
  batch_size: 4
  max_steps: 15
  sampling: {max_new_tokens: 24}
optimizer:
  learning_rate: 3e-4  # higher than usual, because the run is short
