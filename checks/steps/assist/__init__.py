"""The `assist` step asks a language model to summarise the diff. Its answer never affects the verdict."""
