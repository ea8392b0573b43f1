"""Everything that talks to GitHub, which is also the bot's only state."""
