"""Reads llama.cpp's GGUF files, and presents each as a checkpoint in Hugging Face's format."""
