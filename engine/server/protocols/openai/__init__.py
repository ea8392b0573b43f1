"""OpenAI's API, with vLLM's extensions: its request bodies, its routes, and the JSON of its responses."""
