"""The `coverage` step reports which changed statements the tests ran, and compares the project with the base."""
