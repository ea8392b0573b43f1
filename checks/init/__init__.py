"""`checks init`: writes a policy, a pull-request template and workflows for a repository."""
