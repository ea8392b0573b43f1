"""The HTTP APIs. Each is one package of adapters, over the protocol-neutral modules beside it."""
