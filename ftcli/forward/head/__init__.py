"""The output layer, which is applied a chunk at a time, so that the logits of all tokens never exist at once."""
