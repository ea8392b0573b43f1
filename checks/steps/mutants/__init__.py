"""The `mutants` step makes one small mistake on each changed line, to see whether a test then fails."""
