"""Hiding secrets in text. It knows common shapes, so it is best effort."""

import re
from collections.abc import Callable, Iterable

from itemfold.errors import ItemfoldError

Mask = Callable[[str], str] | None
"""Hides the secrets in a text. None means that no text is exported."""
MASK = "[masked]"
_SECRETS = (
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:[^-]|-(?!----END))*+(?:-----END [A-Z ]{1,50}-----)?",
    r"\b(?:sk|rk)[-_][\w-]{20,}",
    r"\b(?:gh[oprsu]_|github_pat_|glpat-|npm_|hf_|pypi-|xox[a-z]-|AIza)[\w-]{20,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",
    r"(?<=://)[^\s/:@]{0,200}:[^\s/@]{1,200}(?=@)",
)
_KNOWN = re.compile("|".join(_SECRETS))
_NAMED = re.compile(
    r"""(?i)((?:password|passwd|secret|token|api[_-]?key|access[_-]?key)\\?["']?[ \t]{0,9}[:=][ \t]{0,9}"""
    r"""|\bbearer |: ?basic )"""
    r"""(?:\\?"[^"\n]{1,500}"|'[^'\n]{1,500}'|[^\s"',;]{4,})"""
)


class Masker:
    def __init__(self, patterns: Iterable[str] = ()) -> None:
        try:
            self._own = list(map(re.compile, patterns))
        except re.error as error:
            raise ItemfoldError(f"--mask takes a regular expression: {error}") from None

    def __call__(self, text: str) -> str:
        for pattern in (*self._own, _KNOWN):
            text = pattern.sub(MASK, text)
        return _NAMED.sub(rf"\1{MASK}", text)
