site_name: ftcli
site_description: Fine-tune language models from one YAML recipe.
theme: {name: readthedocs, highlightjs: false}
use_directory_urls: false  # so that the site also opens from a folder
markdown_extensions: [tables, fenced_code, {toc: {permalink: true}}]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Each of these only points to its page. A recipe schema that a user has saved names them.
exclude_docs: |
  /agents.md
  /evaluating.md
  /optimizers.md
  /own-agent.md
  /sampling.md
  /vllm.md

nav:
  - index.md
  - Guides:
      - guides/first-fine-tune.md
      - guides/classifier.md
      - guides/chat-assistant.md
      - guides/json-extraction.md
      - guides/images.md
      - guides/search.md
      - guides/preferences.md
      - guides/agent.md
      - guides/distilling.md
      - guides/one-gpu.md
      - guides/many-gpus.md
  - Getting started:
      - how-to/installing.md
      - how-to/init.md
      - how-to/migrating.md
  - Preparing data:
      - how-to/data.md
      - how-to/shaping.md
      - how-to/tokens.md
      - how-to/images.md
      - how-to/streaming.md
      - how-to/dry-run.md
      - how-to/making-data.md
  - Training:
      - how-to/adapters.md
      - how-to/learning-rate.md
      - how-to/optimizers.md
      - how-to/forgetting.md
      - how-to/resuming.md
      - how-to/sweeps.md
  - Other methods:
      - how-to/preferences.md
      - how-to/heads.md
      - how-to/distilling.md
      - how-to/sampling.md
      - how-to/agents.md
      - how-to/own-agent.md
      - how-to/vllm.md
  - Hardware:
      - how-to/doctor.md
      - how-to/planning.md
      - how-to/memory.md
      - how-to/one-gpu.md
      - how-to/scaling.md
      - how-to/network.md
  - After training:
      - how-to/reports.md
      - how-to/evaluating.md
      - how-to/benchmarks.md
      - how-to/using.md
      - how-to/serving.md
      - how-to/quantising.md
  - Reference:
      - reference/recipes.md
      - reference/annotated-recipe.md
      - reference/keys.md
      - reference/commands.md
      - reference/run-folder.md
      - reference/training.md
      - reference/optimizations.md
      - reference/compatibility.md
      - reference/families.md
      - reference/glossary.md
  - Results:
      - results/measurements.md
      - results/performance.md
      - results/gpu-benchmark.md
  - Development:
      - development/architecture.md
      - development/gpu-path.md
      - development/development.md
