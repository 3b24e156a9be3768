# Add this job to .gitlab-ci.yml. Set GGML_PARITY_URL to the git URL of ggml-parity, and GGML_PARITY_REF to pin it.
parity:
  image: python:3.11
  variables:
    GGML_PARITY_BUILDS: $CI_PROJECT_DIR/.parity-builds
  # Each build in it is named for its source, compiler and processor, so any runner may share it.
  cache:
    key: parity-builds
    paths:
      - .parity-builds
    when: always
  script:
    - work=$(mktemp -d)
    - git clone --quiet -- "${GGML_PARITY_URL:?}" "$work/source"
    - git -C "$work/source" checkout --quiet "${GGML_PARITY_REF:-HEAD}"
    - bash "$work/source/scripts/install-gate" "$work/env" parity.toml
    - PATH=$work/env/bin:$PATH parity gate --junit parity.xml --html parity.html
  artifacts:
    when: always
    expose_as: parity report
    paths:
      - parity.html
    reports:
      junit: parity.xml
