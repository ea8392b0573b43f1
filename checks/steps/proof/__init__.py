"""The `proof` step checks that a bug fix has a regression test: a test that fails when the fix is taken out.

"The head" is the project with the change. "The base" is a copy in which the change's source files are reverted to the
merge base, while its tests stay as they are on the head. A test "notices" the change if it passes on the head and
fails on the base. In the report, a `Proof` is one test's outcome on both sides, and an `Undoing` sums up the run on the
base if no test noticed the change.
"""
