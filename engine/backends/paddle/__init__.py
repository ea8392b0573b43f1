"""The reference backend: each op in plain Paddle calls, in float32, on any device that Paddle has."""
