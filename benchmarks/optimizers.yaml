# Run it on GSM8K's files: see docs/results/measurements.md.
base_model: HuggingFaceTB/SmolLM2-135M
data:
  train: train.jsonl
  eval: {path: test.jsonl, limit: 48}
  prompt: "Question: {question}\nAnswer:"
  completion: " {answer}"
trainer: {max_steps: 24, batch_size: 8, precision: fp32, save_every: null}
optimizer: {learning_rate: 2e-4, warmup: 2}
