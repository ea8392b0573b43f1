"""The `coverage` step reports which changed statements the tests ran, and the coverage of the whole project."""
