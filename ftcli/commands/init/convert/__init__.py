"""`ftcli init --from` converts a config of Axolotl, LLaMA-Factory, TRL or Ludwig to a recipe."""
