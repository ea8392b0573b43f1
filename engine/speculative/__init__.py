"""Guesses the next few tokens, so that one step can check them all. A guess never changes what is generated."""
