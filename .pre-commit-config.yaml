# Runs the project's own tools, so that a commit and CI never disagree about versions.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
