"""OpenAI's wire format: request bodies in, responses and events out."""
