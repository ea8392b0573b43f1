"""Pure functions from the model to observations and suggestions."""
