"""The engine core's process, and the client through which the HTTP process talks to it."""
