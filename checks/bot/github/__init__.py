"""Access to GitHub: authentication, the REST client, the models of its responses, and a local clone."""
