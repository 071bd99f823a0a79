"""GGUF, the file that llama.cpp and Ollama read. Most of this imports the `gguf` package, which takes a second."""
