"""Summarises a run over files, for scripts and for people."""

from collections import Counter
from typing import Any, get_args

from itemfold.cli.inputs import unknown_lines
from itemfold.core.model.outcome import Counts, Gauges
from itemfold.wire.events import ItemClass
from itemfold.wire.vocabulary import EchoReason, Verdict


def summarise(counts: Counts, gauges: Gauges) -> dict[str, Any]:
    def by_first_label(name: str, *always: str) -> dict[str, int]:
        totals = Counter(dict.fromkeys(always, 0))
        for key, count in counts.items():
            if key[0] == name:
                totals[key[1]] += count
        return dict(totals)

    verdicts = by_first_label("records", *get_args(Verdict))
    return {
        "records": sum(verdicts.values()),
        "verdicts": verdicts,
        "items": by_first_label("items", *get_args(ItemClass)),
        "revisions": counts["revisions",],
        "echoes": by_first_label("echoes", *get_args(EchoReason)),
        "input_bytes": counts["input_bytes",],
        "bytes_saved": sum(by_first_label("suppressed_bytes").values()),
        "results": by_first_label("results"),
        "dead_letters": by_first_label("dead_letters"),
        "incomplete": by_first_label("incomplete_timelines"),
        "unrelated_threads": counts["unrelated_threads",],
        "open": {name: getattr(gauges, name) for name in gauges.__struct_fields__},
    }


def describe(summary: dict[str, Any]) -> str:
    saved, total = summary["bytes_saved"], summary["input_bytes"]
    lines = [
        _line("Records", summary["verdicts"]),
        _line("Items kept", summary["items"]),
        f"{'Revisions':<15}{summary['revisions']:>11,}",
        _line("Echoes dropped", summary["echoes"]),
        f"{'Bytes saved':<15}{saved:>11,}  of {total:,} read ({saved / max(total, 1):.0%})",
    ]
    rare = {"Results": "results", "Dead letters": "dead_letters", "Incomplete": "incomplete"}
    lines += [_line(title, summary[key]) for title, key in rare.items() if summary[key]]
    if unknown := summary.get("unknown_lines"):
        lines.append(f"{'Unknown lines':<15}{sum(unknown.values()):>11,}  {unknown_lines(unknown)}")
    return "\n".join(lines)


def _line(title: str, counts: dict[str, int]) -> str:
    parts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
    return f"{title:<15}{sum(counts.values()):>11,}  {parts}".rstrip()
