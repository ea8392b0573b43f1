"""`checks doctor` reads a repository's settings on GitHub, and says which of them keep the bot from working."""
