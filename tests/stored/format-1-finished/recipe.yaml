base_model:
  name: /example/base
  revision: null
  quantization: null
  trust_remote_code: false
adapter:
  type: lora
  dropout: 0.0
  lora_plus: 1.0
  r: 2
  alpha: 32.0
  rslora: false
  dora: false
  target_modules: all-linear
  modules_to_save: []
data:
  train:
    path: /example/rows.jsonl
    format: auto
    encoding: null
    separator: null
    quoted: true
    sheet: null
    field: null
    config: null
    split: null
    revision: null
    limit: null
    weight: 1.0
    system: null
    prompt: null
    completion: null
    messages: null
    tools: null
    text: null
    chosen: null
    rejected: null
    label: null
    margin: null
  eval:
    hold_out: 2
    limit: null
  system: null
  prompt: '{text}'
  completion: '{category}'
  messages: null
  tools: null
  text: null
  chosen: null
  rejected: null
  label: null
  margin: null
  shuffle: true
  on_error: stop
preprocessing:
  global_max_sequence_length: null
  overflow: truncate
  chat_template: auto
  chat_template_args: {}
  train_on: answers
  special_tokens: auto
  new_special_tokens: []
trainer:
  epochs: 2.0
  max_steps: null
  batch_size: 4
  micro_batch_tokens: auto
  activation_checkpointing: auto
  precision: fp32
  tf32: false
  save_dtype: fp32
  seed: 0
  eval_every: null
  save_every: 15min
  keep_checkpoints: 2
  early_stopping: null
  type: sft
  loss: next_token_softmax_cross_entropy
  keep_best: null
optimizer:
  learning_rate: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup: 0.05
  decay: null
  betas:
  - 0.9
  - 0.999
  epsilon: 1.0e-08
  type: adamw
engine:
  processes: auto
  device_memory: auto
  attention: auto
  compile: false
  type: ddp
trackers: []
output_dir: /example/run
