name: Paddock checks
description: Installs `checks` in its own virtual environment, puts it on PATH, and optionally runs it
inputs:
  args:
    description: The arguments for `checks`, separated by spaces. If there are none, `checks` is only installed
    default: ""
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
      with:
        python-version: "3.12"
        update-environment: false
    # Only a link to `checks` goes on PATH, so that `python` and `pip` remain those of the project.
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
