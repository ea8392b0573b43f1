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
    # Only a script that starts `checks` goes on PATH, so that `python` and `pip` remain those of the project. Outside
    # GitHub's own runners, this Python finds its shared library only through LD_LIBRARY_PATH.
    - shell: bash
      run: | # zizmor: ignore[github-env] the path is the runner's own temporary folder
        home="$RUNNER_TEMP/paddock"
        libraries="$(dirname "$(dirname "$PYTHON")")/lib"
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$libraries"
        "$PYTHON" -m venv --clear "$home"
        "$home/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
        mkdir "$home/path"
        cat > "$home/path/checks" <<SCRIPT
        #!/bin/sh
        export LD_LIBRARY_PATH="\${LD_LIBRARY_PATH:+\$LD_LIBRARY_PATH:}$libraries"
        exec "$home/bin/checks" "\$@"
        SCRIPT
        chmod +x "$home/path/checks"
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
