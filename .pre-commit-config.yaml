# The tools come from `make install`, so their versions are those of constraints.txt.
exclude: ^tests/fixtures/
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: format, name: format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - id: layers
        name: layers
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
