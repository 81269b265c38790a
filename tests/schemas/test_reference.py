"""The generated pages of docs/reference, against the code that they describe."""

import re
from functools import cache

import pytest

from docs.reference import generate
from itemfold.cli.commands.run import run
from itemfold.wire import events, vocabulary

pages = cache(generate.pages)


def test_the_pages_are_current():
    written = {path.name: path.read_text(encoding="utf-8") for path in generate.FOLDER.glob("*.md")}
    assert written == pages(), "run `python -m docs.reference.generate`"


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "page"),
    [
        (run.params[0], "help", None, generate.commands_page),
        (events.Usage, "__doc__", "Token counts.", generate.tables_page),
        (events.Usage, "__doc__", "Token counts.", generate.routes_page),
        (events, "RejectReason", vocabulary.Verdict, generate.events_page),
        (events.ErasureScope, "__doc__", "One owner's part.", generate.events_page),
    ],
)
def test_no_page_is_written_while_something_lacks_a_description(monkeypatch, owner, attribute, value, page):
    monkeypatch.setattr(owner, attribute, value)
    with pytest.raises((generate.Undescribed, KeyError)):
        list(page())


def test_every_link_between_the_pages_has_its_heading():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", pages()[page], re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (target or page, anchor)
        for page, text in pages().items()
        for target, anchor in re.findall(r"\]\((\w+\.md)?#([^)]+)\)", text)
    ]
    assert len(links) > 50
    assert [(page, anchor) for page, anchor in links if anchor not in anchors(page)] == []
