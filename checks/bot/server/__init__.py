"""`checks serve`: the webhook server and its worker threads."""
