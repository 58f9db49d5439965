"""`ftcli init --from` converts what Axolotl, LLaMA-Factory, TRL, ms-swift, Unsloth or Ludwig is given to a recipe."""
