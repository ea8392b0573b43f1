"""An LLM inference engine."""
