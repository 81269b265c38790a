"""Informing a session of which service tiers its models have, so that it is billed for no other."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode

from itemfold.capture.catalogue import STANDARD, Catalogue, asks_for_all_models, catalogue_in
from itemfold.capture.owners import Owner
from itemfold.capture.traffic import Request, Selected
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.envelopes import Subject
from itemfold.wire.positions import RolloutPosition

_MAX_MODELS = 256
_CHOOSING = (methods.START_TURN, methods.SAMPLE, methods.SETTINGS_UPDATED, methods.THREAD_STARTED)


class _Choice(Struct, rename="camel"):
    """A model and a tier, at any of the depths at which a published message can name them."""

    model: str | None = None
    service_tier: str | None = None
    service_tier_for_turn: str | None = None
    params: "_Choice | None" = None
    result: "_Choice | None" = None
    thread: "_Choice | None" = None
    item: "_Choice | None" = None
    thread_settings: "_Choice | None" = None
    collaboration_mode: "_Choice | None" = None
    settings: "_Choice | None" = None

    def flattened(self) -> list["_Choice"]:
        inner = self.params, self.result, self.thread, self.item, self.thread_settings, self.collaboration_mode
        return [self, *(each for part in (*inner, self.settings) if part for each in part.flattened())]


class Tiers:
    """Tracks the models and tiers of one server's threads, and checks the tiers against its model list."""

    def __init__(self) -> None:
        self._models: defaultdict[Owner, set[str]] = defaultdict(set)
        self._settings: dict[str, tuple[str | None, str | None]] = {}
        """Each thread's model and tier."""
        self._with_tier: set[Owner] = set()
        self._informed: set[Owner] = set()
        self._overridden: set[str] = set()
        """The threads whose latest turn has a tier of its own, which no rollout shows."""
        self._version: str | None = None
        self._listed: Catalogue | None = None
        self.home: Path | None = None

    @property
    def is_in_play(self) -> bool:
        return bool(self._with_tier)

    def note_reply(self, request: Request, result: Raw, subject: Subject) -> None:
        """Note the server's version and its model list."""
        self._version = subject.user_agent.partition("/")[2].partition(" ")[0] or self._version
        is_list = request.method == methods.LIST_MODELS and asks_for_all_models(request.params)
        if is_list and (catalogue := Catalogue.from_reply(result, self._version)):
            self._listed = catalogue
            self._informed.clear()
            if self.home:
                catalogue.save(self.home)

    def note(self, owner: Owner, message: Selected) -> None:
        """Note the models and tiers that a message brings into play."""
        if not (
            message.thread and (message.announced or message.method in _CHOOSING or message.view == views.SUB_AGENT)
        ):
            return
        choices: list[_Choice] = []
        with suppress(ValueError, RecursionError):
            choices = msgspec.json.decode(message.value, type=_Choice).flattened()
        models = [choice.model for choice in choices if choice.model]
        tier = next((choice.service_tier for choice in choices if choice.service_tier), None)
        known_model, known_tier = self._settings.get(message.thread, (None, None))
        if message.method in (None, methods.SETTINGS_UPDATED, methods.START_TURN):
            kept = known_tier if message.method == methods.START_TURN else None
            self._settings[message.thread] = models[-1] if models else known_model, tier or kept
        if message.method == methods.START_TURN:
            has_its_own = any(choice.service_tier_for_turn for choice in choices)
            (self._overridden.add if has_its_own else self._overridden.discard)(message.thread)
        self._models[owner].update(filter(None, [*models, known_model]))
        if any(each not in STANDARD for each in (tier, known_tier, *(c.service_tier_for_turn for c in choices))):
            self._with_tier.add(owner)
        self._informed.discard(owner)  # Said again with each turn, as the session may have expired.

    def correct(self, owner: Owner, thread: str, position: RolloutPosition) -> None:
        """Take the tier out of a rollout's message if the server has shown that it sent another."""
        if position.service_tier in STANDARD:
            return
        self._with_tier.add(owner)
        is_live = position.by == "follower"
        if (
            self._listed
            and position.model
            and self._listed.speaks_for(position.model, self._version if is_live else "")
        ):
            was_sent = position.service_tier in self._listed.tiers_of(position.model)
        else:
            was_sent = not (is_live and self._settings.get(thread) == (position.model, None))
        if not was_sent or (is_live and thread in self._overridden):
            position.service_tier = None

    def news(self, owner: Owner, thread: str) -> Selected | None:
        """Return the message that the owner's session needs now, if it needs one."""
        if owner not in self._with_tier or owner in self._informed:
            return None
        if not (catalogue := self._listed or (catalogue_in(self.home) if self.home else None)):
            return None
        self._informed.add(owner)
        names = sorted(self._models[owner])[:_MAX_MODELS]
        models = {name: catalogue.tiers_of(name) for name in names if catalogue.speaks_for(name, self._version)}
        return _notification(methods.SERVICE_TIERS, thread, models=models)

    def settings_of(self, thread: str) -> Selected | None:
        """Return the message that gives a thread's model and tier to a session that has forgotten them."""
        model, tier = self._settings.get(thread, (None, None))
        settings = {"model": model, "serviceTier": tier}
        return _notification(methods.SETTINGS_UPDATED, thread, threadSettings=settings) if model else None


def _notification(method: str, thread: str, **params: object) -> Selected:
    return Selected("server", encode({"method": method, "params": {"threadId": thread, **params}}), method, thread)
