"""Several ranks, each in a process of its own, that the step loop drives as one backend."""
