adapter:
  r: 2
base_model: base
data:
  completion: '{category}'
  eval: 2
  prompt: '{text}'
  train: rows.jsonl
optimizer:
  learning_rate: 0.05
output_dir: run
trainer:
  batch_size: 4
  epochs: 2
  precision: fp32
