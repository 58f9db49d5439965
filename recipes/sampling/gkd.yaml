# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Distils a larger model into a smaller model. Half of the steps train on the student's samples.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: sums.csv
  eval: 32
trainer:
  type: gkd
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  batch_size: 8
  max_steps: 20
  sampling: {max_new_tokens: 24}
optimizer:
  learning_rate: 5e-4
