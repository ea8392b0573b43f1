"""The part of the `compare` step that runs inside the project's pytest. checks/steps/compare/ explains the whole step.

`protocol` describes the tasks that `checks` sends and the replies to them. `server` is where they arrive.
"""
