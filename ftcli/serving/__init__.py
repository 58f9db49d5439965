"""The programs that serve a model, and what they need of it: llama.cpp, Ollama and OpenAI-compatible endpoints."""
