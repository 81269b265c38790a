"""Each response's usage, once, from lines that repeat it."""

from itemfold.capture.rollouts.entries import Counts, TokenInfo


class UsageLines:
    """Newer servers write a `token_usage_record` for each response.

    All of them write `token_count`, but also when only a rate limit or an estimate of the context has changed.
    """

    def __init__(self) -> None:
        self._total: int | None = None
        self._recorded = False
        self._model_spoke = False

    def note_turn(self) -> None:
        self._recorded = self._model_spoke = False

    def note_model_item(self) -> None:
        self._model_spoke = True

    def note_record(self) -> None:
        self._recorded = True

    def newly_counted(self, info: TokenInfo) -> Counts | None:
        """The usage of a response that nothing has reported yet."""
        earlier, self._total = self._total, info.total_token_usage.total_tokens
        last = info.last_token_usage
        is_new = self._model_spoke if earlier is None else self._total != earlier
        return last if is_new and not self._recorded and last.input_tokens + last.output_tokens else None

    def forget_total(self) -> None:
        """An old fork counts from zero again, and may reach its parent's total."""
        self._total = None
