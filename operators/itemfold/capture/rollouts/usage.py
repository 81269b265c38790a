"""Counting each response's usage once, from lines that repeat it."""

from itemfold.wire.codex.rollouts import TokenInfo, TokenUsage


class UsageCounter:
    """Tells a `token_count` that reports a response from one that only restates a running total.

    Codex restates its total whenever a rate limit changes. A file can have several totals: each server that writes it
    keeps its own, and a revert goes back to an earlier one. So a total that has been seen counts again only if the
    model has said something that no count has covered. Newer servers also write a record for each response, which wins.
    """

    def __init__(self, *, has_earlier_total: bool) -> None:
        self._has_earlier_total = has_earlier_total
        self._totals: set[int] = set()
        self._latest: tuple[int, int] | None = None
        self._in_this_turn: set[tuple[int, int]] = set()
        self._recorded: TokenUsage | None = None
        self._turn_has_records = self._has_uncounted_items = False
        self._in_doubt: TokenUsage | None = None

    def start_turn(self) -> None:
        self._in_this_turn, self._in_doubt = set(), None
        self._turn_has_records = self._has_uncounted_items = False

    def note_model_item(self) -> None:
        self._has_uncounted_items = True

    def note_record(self, usage: TokenUsage) -> None:
        self._recorded, self._turn_has_records, self._has_uncounted_items = usage, True, False

    def count(self, info: TokenInfo) -> TokenUsage | None:
        """Return the usage of a response that nothing has reported yet."""
        total, last = info.total_token_usage.total_tokens, info.last_token_usage
        if not last.input_tokens + last.output_tokens:  # An estimate of the context.
            self._totals.add(total)
            return None
        key, is_known = (
            (total, last.total_tokens),
            total in self._totals or (self._has_earlier_total and not self._totals),
        )
        is_new = not is_known or (self._has_uncounted_items and key not in self._in_this_turn)
        is_latest, is_recorded = key == self._latest, self._turn_has_records or last == self._recorded
        self._totals.add(total)
        self._in_this_turn.add(key)
        self._latest, self._recorded = key, None
        if not is_new or is_recorded:
            return None
        self._has_uncounted_items, self._in_doubt = False, last if is_latest else None
        return None if is_latest else last

    def complete_turn(self) -> TokenUsage | None:
        """Return a count that equalled the one before it, if the turn's success shows that it was a response too."""
        usage, self._in_doubt = self._in_doubt, None
        return usage
