"""A sum of responses' tokens and dollars."""

from collections.abc import Iterable
from decimal import Decimal
from operator import add

from msgspec import Struct, field
from msgspec.structs import astuple

from itemfold.wire.events import Usage

STANDARD_TIERS = (None, "", "default", "auto", "standard")


class Total(Struct):
    responses: int = 0
    usage: Usage = field(default_factory=Usage)
    dollars: Decimal | None = None
    """The cost of the responses that have a price."""
    unpriced: set[str] = set()

    def add(self, responses: int, usage: Usage, dollars: Decimal | None, unpriced: Iterable[str]) -> None:
        self.responses += responses
        self.usage = Usage(*map(add, astuple(self.usage), astuple(usage)))
        self.unpriced.update(unpriced)
        if dollars is not None:
            self.dollars = (self.dollars or 0) + dollars


def in_dollars(dollars: Decimal | float | None, unpriced: object) -> str:
    """Write a cost for people. It ends in a plus sign if it leaves out a model that has no price."""
    if dollars is None:
        return "no price"
    return f"{dollars:,.{2 if dollars >= 1 else 4}f}" + ("+" if unpriced and dollars else "")
