# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Teaches a small model to answer without filler words, from preference pairs. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: pairs.csv
  eval: 16
trainer:
  type: dpo
  batch_size: 8
optimizer:
  learning_rate: 2e-4  # higher than usual, because the run has only 18 steps
