"""The pages about the core, held against it."""

import re
from pathlib import Path
from typing import get_args

import pytest

from itemfold.wire import events, records, vocabulary

DOCS = Path(__file__).parents[2] / "docs"


def test_the_api_examples_print_what_the_page_says(capsys):
    examples = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", (DOCS / "api.md").read_text(), re.DOTALL)
    names = {}
    for code, printed in examples:
        exec(code, names)
        assert capsys.readouterr().out == printed
    assert len(examples) == 2


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("rules.md", vocabulary.EchoReason),
        ("events.md", vocabulary.Verdict),
        ("events.md", events.IncompleteReason),
        ("events.md", records.DeadLetterReason),
        ("identities.md", events.RejectReason),
    ],
)
def test_every_reason_is_documented(page, words):
    assert [word for word in get_args(words) if f"`{word}`" not in (DOCS / page).read_text()] == []


def test_every_field_of_every_event_is_documented():
    kinds = [*get_args(events.ItemsEvent | events.IdentitiesEvent | events.ResultsEvent), events.Activity]
    fields = {field for kind in (*kinds, events.DeadLetter) for field in kind.__struct_encode_fields__}
    assert [field for field in fields if f"`{field}`" not in (DOCS / "events.md").read_text()] == []
