"""The rules about code for which no tool has one. Each reads the changed files before and after."""
