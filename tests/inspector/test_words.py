import re
from importlib.resources import files
from typing import get_args

from itemfold.cache.history import Reason
from itemfold.wire.codex.views import STREAMED_FIELDS

FILES = files("itemfold") / "inspector"


def test_every_reason_has_plain_words():
    explained = re.findall(r"^  (\w+): \[", (FILES / "reasons.js").read_text(), re.M)
    assert set(explained) == {word for words in get_args(Reason) for word in get_args(words)}


def test_the_page_streams_the_fields_that_the_transcript_does():
    found = re.findall(r'\["(item/.*)", \["(\w+)"(?:, "(\w+)")?\]\]', (FILES / "live.js").read_text())
    assert {method: (field, index or None) for method, field, index in found} == STREAMED_FIELDS
