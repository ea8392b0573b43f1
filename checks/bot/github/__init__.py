"""Talks to GitHub: authentication, the REST client, response models and the local clone."""
