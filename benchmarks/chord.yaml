# A task at which the model starts with no reward. trainer.chord=null gives plain grpo. See docs/results/measurements.md.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: ../recipes/demo/commands.csv
  eval: 48
  prompt: "{request}"
  completion: "{call}"
trainer:
  type: grpo
  rewards: [exact_match]
  chord: {peak: 0.9, valley: 0.05, decay: 20, batch_size: 8}
  batch_size: 2
  group_size: 4
  max_steps: 30
  eval_every: 10
  save_every: null
  sampling: {max_new_tokens: 28}
optimizer: {learning_rate: 1e-3}
