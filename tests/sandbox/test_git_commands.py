"""Which words of a command in git's config are taken for files that it runs."""

import pytest

from egressguard.workspace.git_commands import files_of_command


def found(command, folder):
    return [str(path.relative_to(folder)) for path in files_of_command(command, folder)]


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("./it", "it"),
        ("!tools/it --quiet", "tools/it"),
        ("sh tools/it", "tools/it"),
        ("env bash -e it", "it"),
        ("sh -eu 'it'", "it"),
        ('bash --noprofile -euo pipefail "it"', "it"),
        ("python3.13 -I it", "it"),
        ("python -W ignore -X utf8 it", "it"),
        ("perl -w -Mstrict it", "it"),
        ("node --experimental-strip-types it", "it"),
        ("bash -O extglob it", "it"),
        ("tidy --script-filename tools/it", "tools/it"),
        ("awk -f it.awk", "it.awk"),
        ("uv run it.py", "it.py"),
        ("node --require ./it.cjs", "it.cjs"),
        ("sh it --stdin-filename main.py", "it"),
        ("tidy --stdin-filename %f | tools/it", "tools/it"),
    ],
)
def test_a_missing_script_is_found(tmp_path, command, script):
    assert found(command, tmp_path) == [script]


@pytest.mark.parametrize(
    "command",
    [
        "crypt.sh clean",
        "git-crypt-sh smudge",
        "bash -o pipefail -c 'go mod tidy && git add go.sum'",
        "python -m tidy",
        "python3 -mruff format -",
        "perl -0777ne 'print if 1'",
        "clang-format -assume-filename=src/a.cpp",
        "shfmt --filename a.sh",
        "perl -pe tidy",
        "perl -nE 'print if 1'",
        "black --stdin-filename=./src/main.py -",
        "biome format --stdin-file-path=a.ts",
        "ssh -J bastion.example.com",
        "ruff format --stdin-filename main.py",
        "prettier --stdin-filepath 'src/index.js'",
        "clang-format --style=file --assume-filename=src/main.cpp",
    ],
)
def test_other_words_are_left_alone(tmp_path, command):
    assert found(command, tmp_path) == []


def test_a_file_that_exists_counts_by_any_name_unless_it_only_names_the_input(tmp_path):
    for name in ("my rules", "main.py"):
        (tmp_path / name).touch()
    assert found("awk -f 'my rules' | tidy --stdin-filename 'main.py'", tmp_path) == ["my rules"]
