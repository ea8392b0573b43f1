"""Turns prompts into checked requests, and generated tokens into text, logprobs and tool calls."""
