"""The `build` step runs the policy's `build` command in the working tree. runner/base_build.py builds the base."""
