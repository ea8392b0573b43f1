name: Paddock checks
description: Puts `checks` on PATH, in an environment of its own, and runs it if given arguments
inputs:
  args:
    description: Arguments for `checks`, split at spaces. With none it is only installed
    default: ""
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
      with:
        python-version: "3.12"
        update-environment: false
    # Only the command goes on PATH, so that the project's own `python` stays as it is.
    - shell: bash
      run: | # zizmor: ignore[github-env] the path is the runner's own temporary folder
        home="$RUNNER_TEMP/paddock"
        "$PYTHON" -m venv --clear "$home"
        "$home/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
        mkdir "$home/path"
        ln -s ../bin/checks "$home/path/"
        echo "$home/path" >> "$GITHUB_PATH"
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
    - if: inputs.args != ''
      shell: bash
      run: |
        read -ra args <<< "$ARGS"
        checks "${args[@]}"
      env:
        ARGS: ${{ inputs.args }}
