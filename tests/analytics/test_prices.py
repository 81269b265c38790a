"""Which of the price list's rates a response gets. Each has 100,000 input tokens and 1,000 of output."""

from datetime import UTC, datetime
from itertools import product

import pytest
from genai_prices import types
from genai_prices.data_snapshot import get_snapshot

from itemfold.pricing.price_list import listed_rates
from itemfold.pricing.prices import Prices
from itemfold.wire.events import Usage


def dollars(model, tier=None, day="2026-11-10"):
    cost = Prices().cost(model, tier, Usage(100_000, 0, 1000), datetime.fromisoformat(day).replace(tzinfo=UTC))
    return cost and float(cost)


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("gpt-5.5", 0.53),
        ("gpt-5.5-20260423", 0.53),
        ("openai/gpt-5.5", 0.53),
        ("azure/gpt-5.5", 0.53),
        ("openrouter/openai/gpt-5.1", 0.135),
        ("openai.gpt-5.5", 0.583),
        ("bedrock/openai.gpt-5.5", 0.583),
        ("global.openai.gpt-5.6-sol", 0.42),
        ("us.openai.gpt-5.6-sol", 0.462),
        ("anthropic/claude-sonnet-4-5", 0.315),
        ("global.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.315),
        ("codex-mini-latest", 0.156),
    ],
)
def test_an_id_is_priced_by_the_provider_that_it_names(model, wanted):
    assert dollars(model) == wanted


@pytest.mark.parametrize(
    "model", ["gpt-5-nano-turbo", "openai.gpt-5.6-sol-pro", "claude-sonnet-4-59", "my-openai/gpt-5.5", "openai/", "."]
)
def test_a_model_is_not_priced_as_one_that_it_resembles(model):
    assert dollars(model) is None


def test_a_tier_costs_the_same_before_the_list_has_it_unless_the_standard_rate_was_another():
    assert dollars("gpt-5.6-terra", "priority", "2026-09-17") == dollars("gpt-5.6-terra", "priority") == 0.424
    assert dollars("gpt-5.6-sol", "priority", "2026-08-01") == 2 * dollars("gpt-5.6-sol", None, "2026-08-01")
    assert dollars("gpt-5.6-luna", "priority", "2026-07-20") is None


def test_a_tier_that_the_model_lacks_was_not_sent():
    assert dollars("gpt-5.4-nano", "priority") == dollars("gpt-5.4-nano")


@pytest.mark.parametrize(
    ("model", "tier"),
    [("gpt-5.5", "gold"), ("gpt-5.1-codex-mini", "flex"), ("openai.gpt-5.5", "priority"), ("azure/gpt-5.5", "flex")],
)
def test_a_tier_that_the_list_says_nothing_of_has_no_price(model, tier):
    assert dollars(model, tier) is None


def test_fast_and_priority_are_one_tier():
    model = "gpt-6.1-sol-healthcare"
    assert dollars(model, "priority") == dollars(model, "fast") > dollars(model)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "perplexity"])
def test_a_response_costs_exactly_what_the_price_list_would_make_of_it(provider):
    when, priced = datetime(2026, 11, 10, tzinfo=UTC), 0
    models = next(each for each in get_snapshot().providers if each.id == provider).models
    for model, tier in product((f"{provider}/{model.id}" for model in models), (None, "priority")):
        for sent, cached, written in ((0, 0, 0), (200_000, 7, 11), (272_000, 0, 0), (272_001, 250_000, 13)):
            usage = Usage(
                input_tokens=sent, cached_input_tokens=cached, cache_write_input_tokens=written, output_tokens=17
            )
            if (cost := Prices().cost(model, tier, usage, when)) is not None:
                tokens = types.Usage(
                    input_tokens=sent, cache_read_tokens=cached, cache_write_tokens=written, output_tokens=17
                )
                assert cost == listed_rates(model, tier, when).calc_price(tokens)["total_price"], model
                priced += 1
    assert priced
