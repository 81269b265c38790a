"""What all input shapes are made of."""

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_ID_LENGTH = 1024
UUID_LENGTH = 36
"""A turn id of this length is unique across threads. Old servers number each thread's turns."""

Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Count = Annotated[int, Meta(ge=0, lt=2**53)]
RpcId = Id | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Item = dict[str, Any]
"""A Responses API item. It has a `type`; its `id` and `call_id` are strings where present."""


class Shape(Struct, rename="camel", kw_only=True, gc=False):
    pass
