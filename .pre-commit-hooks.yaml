- id: checks
  name: checks run
  description: Lint the title, run the tests, and measure the change's coverage
  entry: checks run
  language: python
  stages: [pre-push]
  pass_filenames: false
  always_run: true
  verbose: true
  minimum_pre_commit_version: "3.2.0"
