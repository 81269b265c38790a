"""What a workload's conversations say, and the ids they say it under."""

import base64
import json
import sysconfig
from functools import cache
from itertools import islice
from math import log
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

SMALL_ITEM = 200
REASONING = 1024
DEVELOPER_MESSAGE = 20 * 1024
TOOL_LIST = range(20_000, 35_000, 1000)
LARGE_OUTPUT = 8 * 1024
LARGEST = 256 * 1024
LARGE_OUTPUT_SHARE = 0.05


# Python's own manual and source are real prose and real code, so they compress and need escaping as real text does.
@cache
def manual():
    return "".join(topics.values())


@cache
def source_code():
    library = Path(sysconfig.get_path("stdlib"))
    return "".join(path.read_text() for name in ("asyncio", "email") for path in sorted(library.glob(f"{name}/*.py")))


@cache
def tool_list(size):
    """About this many bytes of tools, with as much schema as prose."""
    words = iter(manual().split())

    def sentence(length):
        return " ".join(islice(words, length))

    def tool(number):
        fields = {f"field_{field}": {"type": "string", "description": sentence(12)} for field in range(4)}
        schema = {"type": "object", "properties": fields, "required": ["field_0"], "additionalProperties": False}
        return {"type": "function", "name": f"tool_{number}", "description": sentence(80), "parameters": schema}

    tools = []
    while len(json.dumps(tools, separators=(",", ":"))) < size:
        tools.append(tool(len(tools)))
    return tools


class Content(Random):
    """Seeded text and ids. Sizes are log-normal around the medians seen in public rollout files."""

    def size(self, median, sigma=0.8):
        return min(LARGEST, 1 + int(self.lognormvariate(log(median), sigma)))

    def excerpt(self, text, size):
        start = self.randrange(len(text) - size)
        return text[start : start + size]

    def prose(self, median=SMALL_ITEM):
        return self.excerpt(manual(), self.size(median))

    def tool_output(self):
        large = self.random() < LARGE_OUTPUT_SHARE
        return self.excerpt(source_code(), self.size(LARGE_OUTPUT, 1.2) if large else self.size(SMALL_ITEM))

    def ciphertext(self):
        return base64.urlsafe_b64encode(self.randbytes(self.size(REASONING * 3 // 4))).decode()

    def uuid(self):
        digits = self.randbytes(16).hex()
        return f"{digits[:8]}-{digits[8:12]}-7{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"

    def provider_id(self, prefix, size=25):
        return f"{prefix}_{self.randbytes(size).hex()}"
