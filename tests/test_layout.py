"""The core does no I/O. That imports point one way is import-linter's contract, in pyproject.toml."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import itemfold
from itemfold.core.model.rows import ThreadRow

PACKAGE = Path(itemfold.__file__).parent
PURE_MODULES = {"bisect", "collections", "contextlib", "dataclasses", "decimal", "enum", "functools", "gc", "hashlib"}
PURE_MODULES |= {"itertools", "msgspec", "re", "typing", "zlib", "itemfold.core", "itemfold.wire"}
IMPURE_BUILTINS = {"open", "print", "input", "eval", "exec", "__import__", "hash"}


def impurities(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (m for m in modules if not any(f"{m}.".startswith(f"{pure}.") for pure in PURE_MODULES))
        elif isinstance(node, ast.Name) and node.id in IMPURE_BUILTINS:
            yield node.id


@pytest.mark.parametrize("package", ["core", "wire"])
def test_the_rules_use_no_files_network_clock_or_chance(package):
    found = {path.name: list(impurities(path.read_text())) for path in (PACKAGE / package).rglob("*.py")}
    assert found
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_the_check_notices_what_it_is_there_for():
    source = "import time\nfrom itemfold.state import store\nfrom itemfold.core import ids\nopen('file')"
    assert list(impurities(source)) == ["time", "itemfold.state", "open"]


def test_no_folder_is_a_heap():
    sizes = Counter(path.parent for path in PACKAGE.rglob("*.py") if path.name != "__init__.py")
    del sizes[PACKAGE / "cli/commands"]  # One for each command.
    assert max(sizes.values()) <= 15


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"\.(last_match|last_live|after_new)\b[\w., ]* \|?= ", ["cursor.py", "injections.py"]),
        (r"head\.requests", ["session.py"]),
        (r"force_setattr\(", ["pages.py"]),
    ],
    ids=["a cursor, and a request's note of it", "the pending requests", "frozen rows"],
)
def test_shared_state_has_one_writer(pattern, owners):
    assert sorted(path.name for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())) == owners


def test_a_row_cannot_change_without_being_saved():
    with pytest.raises(AttributeError, match="immutable"):
        ThreadRow(0, "thread").model = "other"
