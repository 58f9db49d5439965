# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Teaches the model to look a parcel up before it answers. At first it imitates some logs, which show the form of a
# call but mostly guess. The rewards then teach it to call every time.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: {type: lora, r: 16}
data:
  train: parcels.jsonl
  eval: 100
  prompt: "{prompt}"
  completion: "It is in {city}."  # the correct answer; ftcli preprocess tests the reward on it
preprocessing:
  chat_template: chatml_tools  # SmolLM2's chat template does not support tools
trainer:
  type: grpo
  environment: depot.py:Depot
  rewards: [depot.py:success]
  max_turns: 3
  chord: {expert: {path: logs.jsonl, messages: messages}, batch_size: 16, peak: 1, valley: 0, decay: 25}
  batch_size: 4
  max_steps: 35
  eval_every: 5
  sampling: {max_new_tokens: 80}
optimizer:
  learning_rate: 7e-4  # higher than usual, because the run is short
