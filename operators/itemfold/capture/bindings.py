"""A client's word on whose a thread is: `"config": {"itemfold": {...}}` as it starts, resumes or forks it."""

import logging
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from itemfold.wire.labels import RULE, Labels
from itemfold.wire.shapes import MAX_ID_LENGTH

log = logging.getLogger("itemfold")


class Binding(Struct, forbid_unknown_fields=True):
    session: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | None = None
    labels: Labels = {}
    is_faulty: bool = False


class _Config(Struct):
    itemfold: Raw = Raw()


class _Params(Struct):
    config: _Config | None = None


def binding_in(params: Raw) -> Binding | None:
    given = Raw()
    with suppress(msgspec.DecodeError):
        given = (msgspec.json.decode(params, type=_Params).config or _Config()).itemfold
    try:
        return msgspec.json.decode(given, type=Binding | None) if given else None
    except msgspec.ValidationError:
        log.error("config.itemfold takes `session` and `labels`, and %s. The thread gets a session of its own", RULE)
        return Binding(is_faulty=True)
