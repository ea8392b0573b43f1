"""The APIs that the server speaks, one package for each."""
