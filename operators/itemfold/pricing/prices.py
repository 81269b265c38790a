"""Prices a response, by the list that ships with genai-prices. Nothing is fetched."""

from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import msgspec

from itemfold.errors import ItemfoldError
from itemfold.pricing.total import STANDARD_TIERS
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

    def price(self, input_tokens: int) -> dict[str, float | None]:
        rates = self.above[max(passed)] if (passed := [n for n in self.above if input_tokens > n]) else self
        return {
            "input": rates.input,
            "output": rates.output,
            "cache_read": rates.cached_input,
            "cache_write": rates.cache_write,
        }


def priced_as(model: str | None, tier: str | None) -> str:
    return (model or "(no model)") + ("" if tier in STANDARD_TIERS else f"@{tier}")


def moment_of(time_ms: int | None, zone: tzinfo | None = UTC) -> datetime | None:
    """Return an event's time, unless it has none or is out of range. With no zone, it is in the machine's."""
    with suppress(ValueError, OverflowError):
        return None if time_ms is None else datetime.fromtimestamp(time_ms / 1000, UTC).astimezone(zone)
    return None


class Prices:
    def __init__(self, file: Path | None = None) -> None:
        try:
            text = file.read_text(encoding="utf-8-sig") if file else ""
            self._own = msgspec.toml.decode(text, type=dict[str, Rates])
        except UnicodeDecodeError:
            raise ItemfoldError(f"{file} is not UTF-8 text. Save it as UTF-8") from None
        except msgspec.DecodeError as error:
            raise ItemfoldError(f'{file}: {error}. It has a table for each model, such as ["gpt-5.1"]') from None

    @cached_property
    def versions(self) -> tuple[str, str]:
        """Name the built-in list and the user's rates. How the file is laid out changes nothing."""
        from importlib.metadata import version

        rates = msgspec.json.encode(msgspec.to_builtins(self._own, str_keys=True), order="sorted")
        return f"genai-prices {version('genai-prices')}", f"own {sha256(rates).hexdigest()[:12]}"

    def source_of(self, model: str | None, tier: str | None) -> str:
        """Name the list from which a model is priced, with its version."""
        return self.versions[priced_as(model, tier) in self._own]

    def cost(self, model: str | None, tier: str | None, usage: Usage, when: datetime | None) -> Decimal | None:
        """Return a response's dollars, or None if it has no price.

        A model that the file has is priced from the file alone.
        """
        # Loading the list takes longer than most commands that never price anything.
        from itemfold.pricing.price_list import cost_of, listed_rates, own_rates

        if own := self._own.get(priced_as(model, tier)):
            return cost_of(own_rates(**own.price(usage.input_tokens)), usage)
        if not model or model in self._own:
            return None
        rates = listed_rates(model, tier, when or datetime.now(UTC))
        # The list has entries without token rates, which are not free.
        return cost_of(rates, usage) if rates and getattr(rates, "input_mtok", None) else None


LIST_PRICES = Prices()
