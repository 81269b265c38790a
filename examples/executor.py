"""Answers `lookup` for every worker behind `itemfold tap --answer`: `python executor.py HOST:PORT PREFIX`."""

import asyncio
import sys

from itemfold.executor import Connection, Executor, text_output


async def main() -> None:
    async with Executor(Connection(*sys.argv[1:])) as executor:
        async for call in executor:
            if call.tool == "lookup":
                outcome = await executor.answer(call, text_output(f"found {call.arguments['q']}"))
                print(call.call_id, outcome, flush=True)


asyncio.run(main())
