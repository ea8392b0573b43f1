"""The `requirements` step checks the diff alone: the policy's requirements, conflict markers and private keys."""
