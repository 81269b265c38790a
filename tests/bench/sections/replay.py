"""What an item costs in a long session that is rebuilt with no captured injection."""

import json
import time

from itemfold import Folder, Record
from tests.bench.meter import verify
from tests.bench.report import at_most, ratio


def run(bench):
    sizes = bench.scaled(5_000), bench.scaled(50_000)
    costs = {turns: [] for turns in sizes}
    for _ in range(bench.repeats):  # They take turns, so that a slow spell on the machine falls on both.
        for turns in sizes:
            costs[turns].append(microseconds_an_item(turns))
    bench.report.table("A replay of echoes alone", [{"Turns": n, "CPU µs an item": each} for n, each in costs.items()])
    growth = ratio(costs[sizes[1]], costs[sizes[0]])
    bench.report.targets("replay", [at_most("Cost of an item at 10x the turns", growth, 1.3)])


def microseconds_an_item(turns):
    def raw(thread, turn, number):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": f"prompt {number}"}]}
        message = {"method": "rawResponseItem/completed", "params": {"threadId": thread, "turnId": turn, "item": item}}
        return Record("chat", json.dumps(message).encode())

    records = [raw("first", f"turn-{number}", number) for number in range(turns)]
    records += [raw("second", "auto-compact-0", number) for number in range(turns)]
    folder, start = Folder(), time.process_time()
    echoes = sum(folder.fold(record).verdict == "echo" for record in records)
    seconds = time.process_time() - start
    verify("echoes", echoes, turns)
    return seconds * 1e6 / turns
