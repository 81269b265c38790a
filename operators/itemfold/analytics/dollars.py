"""Prices the rows of `responses`."""

from decimal import Context, Decimal

from itemfold.analytics.columns import DOLLAR_DIGITS, DOLLAR_PLACES, TOKENS
from itemfold.analytics.table_buffer import Row
from itemfold.pricing.prices import Prices, moment_of
from itemfold.wire.events import Usage

_STEP, _CONTEXT = Decimal(10) ** -DOLLAR_PLACES, Context(prec=DOLLAR_DIGITS)


def usage_of(response: Row) -> Usage | None:
    return None if response["total_tokens"] is None else Usage(**{name: response[name] or 0 for name in TOKENS})


def price_columns(response: Row, prices: Prices) -> Row:
    """Return a response's dollars and where its rates came from. Both are null if it has no usage or no price."""
    model, tier, usage = response["model"], response["service_tier"], usage_of(response)
    if usage is None or (dollars := prices.cost(model, tier, usage, moment_of(response.get("time")))) is None:
        return {"dollars": None, "price_list": None}
    return {"dollars": dollars.quantize(_STEP, context=_CONTEXT), "price_list": prices.source_of(model, tier)}
