# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Teaches a small model to answer without padding, from labels. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: labelled.csv
  eval: 16
trainer:
  type: kto
  batch_size: 8
optimizer:
  learning_rate: 2e-4  # high, for a run of 18 steps
