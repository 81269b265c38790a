"""Naming what a file is, when its first line shows that it is not JSON Lines."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE

from itemfold.capture.lines import NumberedLine, is_object

LINES_TO_JUDGE_BY = 3

_OBJECTS_ON_ONE_LINE = re.compile(rb"\}[ \t]*\r+[ \t]*\{")


def other_layout(start: list[NumberedLine]) -> str | None:
    """Say what is wrong with the whole file, and how to put it right. None if only a line is at fault."""
    first, *others = (line for _, line, _ in start)
    if first.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"{\0", b"\0{")):
        return "it is UTF-16. Save it as UTF-8"
    if _OBJECTS_ON_ONE_LINE.search(first):
        return "its lines end in CR alone. Save it with LF or CRLF"
    if first == b"[" or (first.startswith(b"[") and (first.endswith(b",") or not any(map(is_object, others)))):
        return "it is one JSON array. `jq -c '.[]'` gives one object a line"
    if first == b"{" and others and others[0].startswith(b'"'):
        return "its objects are spread over several lines. `jq -c .` gives one a line"
    return None
