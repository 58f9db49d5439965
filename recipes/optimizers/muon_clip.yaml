# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains every weight with Muon, and bounds the attention logits. The data is synthetic.
base_model: HuggingFaceTB/SmolLM2-135M
data:
  train: ../demo/commands.csv
  eval: 24
  prompt: "Request: {request}\nCall:"
  completion: " {call}"
trainer:
  max_steps: 12
optimizer:
  type: muon_clip
  learning_rate: 6e-4  # higher than usual, because the run is short
