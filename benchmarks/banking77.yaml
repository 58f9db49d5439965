# Run by banking77.py, which sets data.train.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: train.csv
  prompt: "{text}"
  completion: "{category}"
trainer: {max_steps: 200, batch_size: 16}
optimizer: {learning_rate: 1e-3}
