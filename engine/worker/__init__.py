"""One rank of a model: its configuration, its memory requirements and its model runner."""
