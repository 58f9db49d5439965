# yaml-language-server: $schema=../../schemas/recipe.schema.json
# The teacher is a copy of the student that sees each row's correct answer. The student learns to answer without it.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: sums.csv
  eval: 32
trainer:
  type: gkd
  teacher_context: "Reply with the sum and nothing else. Your reply is: {answer}"
  teacher_samples: true
  on_policy: 0
  batch_size: 8
  max_steps: 20
  sampling: {max_new_tokens: 24}
optimizer:
  learning_rate: 5e-4
