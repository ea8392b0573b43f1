"""`engine route`: one address in front of several servers."""
