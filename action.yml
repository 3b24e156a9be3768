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
    description: Extras of ggml-parity to install, separated by commas, such as transcribe or funasr.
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
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    # ggml is compiled for this runner's processor, so the environment is not cached between runs.
    - name: Install ggml-parity
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/ggml-parity"
        "$RUNNER_TEMP/ggml-parity/bin/python" -m pip install "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"

    - name: Gate
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        CASES: ${{ inputs.cases }}
        REPORTS: ${{ inputs.reports }}
      run: |
        flags=("--html=$REPORTS/report.html" "--junit=$REPORTS/report.xml" "--json=$REPORTS/report.json")
        while IFS= read -r name; do
          if [ -n "$name" ]; then flags+=("--case=$name"); fi
        done <<< "$CASES"
        mkdir -p -- "$REPORTS"
        "$RUNNER_TEMP/ggml-parity/bin/parity" gate "${flags[@]}" -- "$CONFIG"

    - name: Upload the reports
      if: ${{ !cancelled() && inputs.artifact != '' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ inputs.reports }}
        if-no-files-found: ignore
