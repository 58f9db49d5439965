# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Teaches a small model to answer smart-home requests with JSON. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: commands.csv
  eval: 24
  prompt: "{request}"
  completion: "{call}"
trainer:
  batch_size: 8
optimizer:
  learning_rate: 1e-3
