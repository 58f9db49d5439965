base_model:
  name: /example/base
  revision: null
  trust_remote_code: false
adapter:
  type: lora
  r: 2
  alpha: 32.0
  dropout: 0.0
  target_modules: all-linear
data:
  train:
    path: /example/rows.jsonl
    format: auto
    encoding: null
    limit: null
  eval:
    hold_out: 2
    limit: null
  system: null
  prompt: '{text}'
  completion: '{category}'
  messages: null
  shuffle: true
preprocessing:
  global_max_sequence_length: null
  overflow: truncate
  chat_template: auto
  special_tokens: auto
trainer:
  type: sft
  loss: next_token_softmax_cross_entropy
  epochs: 2.0
  max_steps: null
  batch_size: 4
  micro_batch_tokens: auto
  activation_checkpointing: false
  precision: fp32
  save_dtype: fp32
  seed: 0
  eval_every: null
  save_every: 15min
  keep_checkpoints: 2
  keep_best: null
  early_stopping: null
optimizer:
  learning_rate: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup: 0.05
  decay: null
  type: adamw
  betas:
  - 0.9
  - 0.999
  epsilon: 1.0e-08
engine:
  processes: auto
  type: ddp
output_dir: /example/run
