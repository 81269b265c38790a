"""Reads the docstrings that describe fields and words.

Such a docstring ends in a list, with entries like "- `name`, `other_name`: What they mean."
"""

import ast
import inspect
import re
from itertools import pairwise

_ENTRY = re.compile(r"^- ((?:`[^`]+`(?:, )?)+): (.*(?:\n  .*)*)", re.MULTILINE)


def split(docstring):
    """Return the text before the list, and the meaning of each name in the list."""
    text = inspect.cleandoc(docstring or "")
    meanings = {
        name: " ".join(meaning.split()) for names, meaning in _ENTRY.findall(text) for name in names.split("`")[1::2]
    }
    return _ENTRY.sub("", text).strip(), meanings


def fields(struct):
    """Return the meaning of each field of a class, including those that its bases describe."""
    return {name: meaning for base in reversed(struct.__mro__) for name, meaning in split(base.__doc__)[1].items()}


def of_variable(module, name):
    """Return the docstring that follows an assignment, which Python itself does not keep."""
    statements = ast.parse(inspect.getsource(module)).body
    for statement, following in pairwise(statements):
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            return following.value.value
    raise LookupError(f"{module.__name__} does not assign {name}")
