"""The export for llama.cpp and Ollama."""
