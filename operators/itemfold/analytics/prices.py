"""Prices a response, by the list that ships with genai-prices. Nothing is fetched."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from operator import mul
from pathlib import Path
from typing import Annotated

import msgspec
from genai_prices import types

from itemfold.analytics.price_list import STANDARD_TIERS, listed_rates
from itemfold.errors import ItemfoldError
from itemfold.wire.events import Usage

Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Rates(msgspec.Struct, forbid_unknown_fields=True):
    """Dollars for a million tokens.

    Cached and cache-written ones cost as much as other input, unless they have a rate.
    """

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    above: "dict[int, Rates]" = {}
    """Rates for the whole of a response that has more input tokens than this."""

    def price(self, input_tokens: int) -> types.ModelPrice:
        rates = self.above[max(passed)] if (passed := [n for n in self.above if input_tokens > n]) else self
        named = {
            "input": rates.input,
            "output": rates.output,
            "cache_read": rates.cached_input,
            "cache_write": rates.cache_write,
        }
        return types.ModelPrice(
            **{f"{name}_mtok": Decimal(str(rate)) for name, rate in named.items() if rate is not None}
        )


def priced_as(model: str | None, tier: str | None) -> str:
    return (model or "(no model)") + ("" if tier in STANDARD_TIERS else f"@{tier}")


class Prices:
    def __init__(self, file: Path | None = None) -> None:
        try:
            text = file.read_text(encoding="utf-8-sig") if file else ""
            self._own = msgspec.toml.decode(text, type=dict[str, Rates])
        except UnicodeDecodeError:
            raise ItemfoldError(f"{file} is not UTF-8 text") from None
        except msgspec.DecodeError as error:
            raise ItemfoldError(f'{file}: {error}. It has a table for each model, such as ["gpt-5.1"]') from None

    def cost(self, model: str | None, tier: str | None, usage: Usage, when: datetime | None) -> Decimal | None:
        """Return a response's dollars, or None if it has no price.

        A model that the file has is priced from the file alone.
        """
        if own := self._own.get(priced_as(model, tier)):
            return _cost(own.price(usage.input_tokens), usage)
        if not model or model in self._own:
            return None
        rates = listed_rates(model, tier, when or datetime.now(UTC))
        # The list has entries without token rates, which are not free.
        return _cost(rates, usage) if rates and getattr(rates, "input_mtok", None) else None


def _cost(rates: types.ModelPrice, usage: Usage) -> Decimal:
    cached, written = usage.cached_input_tokens, usage.cache_write_input_tokens
    sent = max(usage.input_tokens, cached + written)
    flat = tuple([(name, _rate_for(sent, rate)) for name, rate in vars(rates).items() if not name.startswith("_")])
    request, *each = _unit_costs(flat)
    return sum(map(mul, each, (sent - cached - written, cached, written, usage.output_tokens)), request)


def _rate_for(input_tokens: int, rate: Decimal | types.TieredPrices | None) -> Decimal | None:
    if not isinstance(rate, types.TieredPrices):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)


@cache
def _unit_costs(rates: tuple[tuple[str, Decimal | None], ...]) -> list[Decimal]:
    """Return the cost of a request, and of one plain, cached, cache-written and output token.

    genai-prices takes longer to price a response than it takes to read it, so it is asked once for each set of rates.
    """
    none = {"input_tokens": 0, "cache_read_tokens": 0, "cache_write_tokens": 0, "output_tokens": 0}

    def cost(**tokens: int) -> Decimal:
        return types.ModelPrice(**dict(rates)).calc_price(types.Usage(**none | tokens))["total_price"]

    cached, written = cost(input_tokens=1, cache_read_tokens=1), cost(input_tokens=1, cache_write_tokens=1)
    return [cost(), *(each - cost() for each in (cost(input_tokens=1), cached, written, cost(output_tokens=1)))]
