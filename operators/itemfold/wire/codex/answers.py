"""What the server takes as the result of each of its requests. Any other field is allowed."""

from typing import Any, Literal

import msgspec

from itemfold.wire.codex import methods
from itemfold.wire.shapes import Shape

Decision = Literal["accept", "acceptForSession", "decline", "cancel"]


class _Text(Shape, tag="inputText", tag_field="type"):
    text: str


class _Image(Shape, tag="inputImage", tag_field="type"):
    image_url: str


class _Audio(Shape, tag="inputAudio", tag_field="type"):
    audio_url: str


class _ToolOutput(Shape):
    success: bool
    content_items: list[_Text | _Image | _Audio]


class _Amendment(Shape, forbid_unknown_fields=True):
    accept_with_execpolicy_amendment: dict[str, Any] | None = None
    apply_network_policy_amendment: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if bool(self.accept_with_execpolicy_amendment) == bool(self.apply_network_policy_amendment):
            raise ValueError


class _CommandApproval(Shape):
    decision: Decision | _Amendment


class _FileApproval(Shape):
    decision: Decision


class _Permissions(Shape):
    permissions: dict[str, Any]


class _Answer(Shape):
    answers: list[str]


class _UserInput(Shape):
    answers: dict[str, _Answer]


class _Elicited(Shape):
    action: Literal["accept", "decline", "cancel"]


_SHAPES: dict[str, type[Shape]] = {
    methods.TOOL_CALL: _ToolOutput,
    "item/commandExecution/requestApproval": _CommandApproval,
    "item/fileChange/requestApproval": _FileApproval,
    "item/permissions/requestApproval": _Permissions,
    "item/tool/requestUserInput": _UserInput,
    methods.ELICITATION: _Elicited,
}


def fits(method: str, result: Any) -> bool:
    """Whether a result has the shape that this request asks for. A request of a later Codex takes any object."""
    try:
        msgspec.convert(result, _SHAPES.get(method, dict))
    except msgspec.ValidationError:
        return False
    return True
