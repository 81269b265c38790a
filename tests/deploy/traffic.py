"""Input that makes the operator write to every one of its topics."""

from importlib.resources import files

SAMPLE = files("itemfold") / "samples/two-rebuilds.jsonl"
SESSION = "sample"
PRIVATE = "the patient's private words"


def traffic(session=SESSION):
    said = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": PRIVATE}]}
    return [
        *((session, line) for line in SAMPLE.read_bytes().splitlines()),
        (session, {"method": "harness/item", "params": {"item": said}}),
        (session, {"method": "harness/toolResult", "params": {"callId": "unknown", "result": {"text": PRIVATE}}}),
        ("broken", f'{{"text": "{PRIVATE}'.encode()),
    ]
