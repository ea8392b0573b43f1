"""The `analyse` step finds defects that the change introduces, without running the code."""
