"""Finds a model's rates in genai-prices, without the guesses that the package makes.

It would match an id by its beginning, and price a tier as the standard one wherever it has no rate for that day.
"""

import re
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import cache
from operator import mul
from typing import NamedTuple

from genai_prices import types
from genai_prices.data_snapshot import get_snapshot

from itemfold.pricing.total import STANDARD_TIERS
from itemfold.wire.events import Usage

_OTHER_NAME = {"priority": "fast", "fast": "priority"}
_PROVIDER_IDS = {"bedrock": "aws", "amazon-bedrock": "aws", "gemini": "google", "vertex-ai": "google", "xai": "x-ai"}
_BEDROCK_ID = re.compile(r"([a-z-]+\.){1,2}[a-z]")
_SNAPSHOT = re.compile(r"([-@](\d{4}-\d\d-\d\d|\d{8}|latest))?(-v\d+)?(:\d+)?")
"""What may follow a model's name, and leave it the same model."""


class ListedModel(NamedTuple):
    model: types.ModelInfo
    tier_starts: dict[str, list[datetime]]
    """The days from which each tier's rates are listed, in order."""


def listed_rates(model: str, tier: str | None, when: datetime) -> types.ModelPrice | None:
    if (listing := _find(model.lower())) is None:
        return None
    standard, starts = listing.model.get_prices(when), listing.tier_starts
    if tier is None or tier in STANDARD_TIERS:
        return standard
    if (name := tier if tier in starts else _OTHER_NAME.get(tier, tier)) not in starts:
        # Codex names the tier that was asked for, but sends none that the model lacks.
        return standard if "default" in starts and tier in _listed_tiers() else None
    # Tiers existed before the list had them. A tier's later rate holds for an earlier day with the same standard rate.
    days = [when] if starts[name][0] <= when else starts[name]
    day = next((day for day in days if listing.model.get_prices(day) == standard), None)
    return listing.model.get_prices(day, {"service_tier": name}) if day else None


@cache
def _find(model: str) -> ListedModel | None:
    providers = get_snapshot().providers
    provider, name = _provider_of(model)
    found = provider.find_model(name, all_providers=providers)
    if not (found and (found.id.lower() == name or _is_named(found.match, name))):
        return None
    # A provider may resell another's model at its price, but has tiers of its own.
    return ListedModel(found, _tier_starts(found) if any(found is own for own in provider.models) else {})


def _provider_of(model: str) -> tuple[types.Provider, str]:
    """Return the provider that an id names or implies, and what it calls the model."""
    providers = {provider.id: provider for provider in get_snapshot().providers}
    prefix, slash, name = model.partition("/")
    prefix = prefix.replace("_", "-")
    if slash and (named := providers.get(_PROVIDER_IDS.get(prefix, prefix))):
        return named, name
    if _BEDROCK_ID.match(model):
        return providers["aws"], model
    makers = (each for each in providers.values() if each.model_match and each.model_match.is_match(model))
    return next(makers, providers["openai"]), model


def _is_named(clause: types.MatchLogic, name: str) -> bool:
    """Return whether the name is this model's, and does not only resemble it."""
    match clause:
        case types.ClauseOr(or_=clauses) | types.ClauseAnd(and_=clauses):
            return any(_is_named(each, name) for each in clauses)
        case types.ClauseRegex(regex=pattern):
            pass
        case (
            types.ClauseEquals(equals=text)
            | types.ClauseStartsWith(starts_with=text)
            | types.ClauseEndsWith(ends_with=text)
            | types.ClauseContains(contains=text)
        ):
            pattern = re.escape(text.lower())
    if (found := re.search(pattern, name)) is None:
        return False
    before, after = name[: found.start()], name[found.end() :]
    if name.startswith("ft:"):  # The rest is the owner's name for a tuned model.
        return not before
    return before[-1:] in ("", ".", "/") and bool(_SNAPSHOT.fullmatch(after))


def _tier_starts(model: types.ModelInfo) -> dict[str, list[datetime]]:
    starts: dict[str, list[datetime]] = {}
    for variant in model.price_variants or ():
        if list(variant.when) == ["service_tier"]:
            day = getattr(variant.constraint, "start_date", datetime.min)
            starts.setdefault(variant.when["service_tier"], []).append(datetime.combine(day, time(), UTC))
    return {tier: sorted(days) for tier, days in starts.items()}


@cache
def _listed_tiers() -> set[str]:
    (openai,) = (provider for provider in get_snapshot().providers if provider.id == "openai")
    return {tier for model in openai.models for tier in _tier_starts(model)}


def own_rates(**dollars: float | None) -> types.ModelPrice:
    return types.ModelPrice(
        **{f"{name}_mtok": Decimal(str(rate)) for name, rate in dollars.items() if rate is not None}
    )


def cost_of(rates: types.ModelPrice, usage: Usage) -> Decimal:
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
