"""The `mutants` step does mutation testing on the changed lines.

A mutant is the project with one small, deliberate mistake on one line. It is caught if a test then fails, and it
survives if every test still passes, which shows that the tests run the line without checking what it does.
"""
