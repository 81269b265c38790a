"""The pages about the core, held against it."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_api_examples_print_what_the_page_says(capsys):
    examples = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", (DOCS / "api.md").read_text(), re.DOTALL)
    names = {}
    for code, printed in examples:
        exec(code, names)
        assert capsys.readouterr().out == printed
    assert len(examples) == 2
