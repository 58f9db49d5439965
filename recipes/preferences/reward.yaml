# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains a reward model that gives answers with filler words a lower score. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: pairs.csv
  eval: 16
trainer:
  type: reward
  batch_size: 8
optimizer:
  learning_rate: 2e-4
