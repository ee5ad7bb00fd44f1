# The checks of `make lint`, except clang-tidy. The hooks call the tools on the PATH, so they download nothing and
# use the same versions as `make lint`. Activate the environment that `make install` creates.
repos:
  - repo: local
    hooks:
      - id: ruff-format
        name: ruff format
        entry: ruff format --check
        language: system
        pass_filenames: false
      - id: ruff-check
        name: ruff check
        entry: ruff check
        language: system
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(python/treadle/|pyproject\.toml$)
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: clang-format-22 --dry-run --Werror
        language: system
        files: ^(include|src|python/binding|tests|examples|bench)/.*\.(h|cpp|cu)$
