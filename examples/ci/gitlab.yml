# Add this job to .gitlab-ci.yml, and set GGML_PARITY_URL to the git URL of ggml-parity.
parity:
  image: python:3.11
  script:
    - pip install "git+${GGML_PARITY_URL:?}"
    - parity gate --junit parity.xml --html parity.html
  artifacts:
    when: always
    expose_as: parity report
    paths:
      - parity.html
    reports:
      junit: parity.xml
