"""This package drives the programs that serve a model: llama.cpp, Ollama and OpenAI-compatible endpoints."""
