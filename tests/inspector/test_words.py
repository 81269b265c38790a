import re
from importlib.resources import files
from typing import get_args

from itemfold.cache.history import Reason

FILES = files("itemfold") / "inspector"


def test_every_reason_has_plain_words():
    explained = re.findall(r"^  (\w+): \[", (FILES / "reasons.js").read_text(), re.M)
    assert set(explained) == {word for words in get_args(Reason) for word in get_args(words)}
