"""Offers tools to a model, and parses reasoning content and tool calls out of its reply."""
