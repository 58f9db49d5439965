# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains LoRA on a 4-bit model. It needs the bitsandbytes extra. The data is synthetic.
base_model:
  name: HuggingFaceTB/SmolLM2-135M
  quantization: nf4
adapter: {type: lora, r: 16}
data:
  train: ../demo/commands.csv
  eval: 24
  prompt: "Request: {request}\nCall:"
  completion: " {call}"
optimizer:
  learning_rate: 1e-3
