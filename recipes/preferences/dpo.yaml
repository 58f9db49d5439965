# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Teaches a small model to answer without padding, from pairs. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: pairs.csv
  eval: 16
trainer:
  type: dpo
  batch_size: 8
optimizer:
  learning_rate: 2e-4  # high, for a run of 18 steps
