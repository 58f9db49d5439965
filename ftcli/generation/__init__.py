"""Drawing samples from a model: with a key-value cache that holds each prompt once, or through vLLM."""
