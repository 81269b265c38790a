"""`python -m schemas.generate` writes every JSON file in this folder from the structs in itemfold.wire."""

import json
from pathlib import Path

from itemfold.wire.events import OUTPUT_TOPICS
from schemas import asyncapi, json_schema

FOLDER = Path(__file__).parent


def files():
    documents = {
        "raw.schema.json": json_schema.raw(),
        "line.schema.json": json_schema.line(),
        **{f"{topic}.schema.json": json_schema.output(topic) for topic in OUTPUT_TOPICS},
        "asyncapi.json": asyncapi.document(),
    }
    return {name: json.dumps(document, indent=2, ensure_ascii=False) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
