"""An imitation of GitHub that runs on a local port. `api.py` has the class that the tests use."""
