repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, clang-format and mypy
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, c++, cuda]
  - repo: https://github.com/rhysd/actionlint
    rev: v1.7.7
    hooks:
      - id: actionlint
