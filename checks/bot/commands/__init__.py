"""The commands that people give the bot in comments: `/re-run`, `/recheck`, `/skip-ci` and `/help`."""
