# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Runs DPO on a model that has had SFT, on one 80 GB GPU.
# This recipe passes ftcli validate, but has NOT BEEN RUN.
# To continue from your SFT run, give its model folder as base_model, or its adapter as adapter: {path: ...}.
base_model: allenai/Llama-3.1-Tulu-3-8B-SFT
adapter: {type: lora, r: 32}
data:
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: {path: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs, limit: 500}
preprocessing:
  global_max_sequence_length: 2048
  overflow: drop
trainer:
  type: dpo
  batch_size: 64
  eval_every: 200
optimizer:
  learning_rate: 5e-6
