"""The `measure` step runs a command that prints numbers on the base and on the head, and compares the numbers.

A *measurement* is such a command. Each of its numbers has a *key*, such as `accuracy` or `logprobs[3]`. A *round* is
one run on each side. Numbers that repeat exactly are compared as they are. Those that do not, such as timings, get more
rounds until a confidence interval for their change lies on one side of the tolerance.
"""
