"""The HTTP layer that the server and the router share: the app, its middleware, errors and server-sent events."""
