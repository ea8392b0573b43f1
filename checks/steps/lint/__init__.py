"""The `lint` step checks the pull request's title, description and checklist."""
