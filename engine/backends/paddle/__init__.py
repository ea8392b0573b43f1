"""The reference backend. It runs each op as plain Paddle calls in float32, on any device that Paddle supports."""
