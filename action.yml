name: ggml-parity gate
description: Judge an engine against the goldens of a parity.toml, and keep the reports.

inputs:
  config:
    description: The parity.toml to gate.
    default: parity.toml
  cases:
    description: The cases to gate, one name on each line. By default, all of them.
    default: ""
  extras:
    description: Extras of ggml-parity to install, separated by commas, such as funasr. A case with a model file needs none.
    default: ""
  python-version:
    description: The Python that runs parity; 3.11 or newer.
    default: "3.11"
  reports:
    description: The folder for report.html, report.xml and report.json.
    default: parity-reports
  artifact:
    description: The name to upload the reports under, which must differ in each job of a matrix. Empty uploads nothing.
    default: parity-reports

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    # The job's environment is left alone, so each step tells this Python where its libpython is.
    - id: builds
      name: Name the build
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        key=$("$GITHUB_ACTION_PATH/scripts/install-gate" --key)
        echo "key=ggml-parity-$key" >> "$GITHUB_OUTPUT"

    # ggml is compiled for the runner's processor, which is part of the key.
    - id: cache
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/ggml-parity-builds
        key: ${{ steps.builds.outputs.key }}

    - name: Install ggml-parity
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        CONFIG: ${{ inputs.config }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        export GGML_PARITY_BUILDS="$RUNNER_TEMP/ggml-parity-builds"
        IFS=', ' read -r -a extras <<< "$EXTRAS"
        "$GITHUB_ACTION_PATH/scripts/install-gate" "$RUNNER_TEMP/ggml-parity" "$CONFIG" "${extras[@]}"

    # Before the gate, so that a red one keeps the build too.
    - if: ${{ steps.cache.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/ggml-parity-builds
        key: ${{ steps.builds.outputs.key }}

    - name: Gate
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        CONFIG: ${{ inputs.config }}
        CASES: ${{ inputs.cases }}
        REPORTS: ${{ inputs.reports }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        flags=("--html=$REPORTS/report.html" "--junit=$REPORTS/report.xml" "--json=$REPORTS/report.json")
        while IFS= read -r name; do
          if [ -n "$name" ]; then flags+=("--case=$name"); fi
        done <<< "$CASES"
        mkdir -p -- "$REPORTS"
        "$RUNNER_TEMP/ggml-parity/bin/parity" gate "${flags[@]}" -- "$CONFIG"

    - name: Upload the reports
      if: ${{ !cancelled() && inputs.artifact != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ inputs.reports }}
        if-no-files-found: ignore
