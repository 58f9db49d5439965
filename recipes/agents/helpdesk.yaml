# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Trains the model inside an agent that is written with the openai package, which must be installed. At first it
# imitates some logs, which show the form of each step but succeed in only 6% of cases. The rewards teach it the rest.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: orders.jsonl
  eval: 100
  prompt: "{question}"
preprocessing:
  chat_template: chatml_tools  # SmolLM2's chat template does not support tools
trainer:
  type: grpo
  agent: helpdesk.py:rollout
  chord:
    expert: {path: helpdesk-logs.jsonl, messages: messages, tools: helpdesk-tools.json}
    batch_size: 32
    peak: 1
    valley: 0
    decay: 45
  batch_size: 4
  max_steps: 60
  eval_every: 10
  sampling: {max_new_tokens: 40}
optimizer:
  learning_rate: 5e-4  # higher than usual, because the run is short
