"""Searches a cache that has many cold sessions, while its index fills and once it is full."""

import json
import time
from contextlib import closing
from urllib.parse import urlencode

from msgspec.structs import replace

from itemfold.cache.database import open_database
from itemfold.cache.search.index import FILE_NAME
from itemfold.cache.search.indexer import Indexer
from tests.bench.meter import peak_mib, verify
from tests.support.waiting import wait_until

REPEATS, WATCHED = 5, 500
PENDING = "itemfold_cache_search_pending"
SEARCHES = {
    "A common word, ms": ({"search": "the"}, True),
    "Four common words, ms": ({"search": "the of is a"}, True),
    "A small tenant, ms": ({"search": "the", "label": "tenant=small"}, True),
    "No match, ms": ({"search": "walrus"}, False),
}


def search(cache, query):
    started = time.monotonic()
    page = json.loads(cache.get(f"/v1/sessions?{urlencode(query)}")[1])
    return (time.monotonic() - started) * 1000, page


def while_filling(cache):
    slowest = max(search(cache, query)[0] for query, _ in SEARCHES.values())
    started, before = time.monotonic(), cache.metric(PENDING)
    wait_until(lambda: time.sleep(0.2) or cache.metric(PENDING) <= max(0, before - WATCHED), cache.output, 600)
    rate = (before - cache.metric(PENDING)) / (time.monotonic() - started)
    return {"Indexed a second": rate or "-", "Slowest search meanwhile, ms": slowest}


def fill(state, first_state):
    """Index a stopped cache's copies with the text of their originals, which saves reading each from the archive."""
    with open_database(first_state) as database, closing(Indexer(database)) as indexer:
        documents = [indexer._read(indexer._outline(each)) for each in keys(database)]
    texts = {epoch.session[:-5]: epoch for document in documents for epoch in document.epochs}

    def with_text(outline):
        epochs = [replace(texts[each.session[:-5]], session=each.session, name=each.name) for each in outline.epochs]
        return outline._replace(epochs=epochs)

    with open_database(state) as database, closing(Indexer(database)) as indexer:
        waiting = indexer._differences()[0]
        for start in range(0, len(waiting), 100):
            indexer._index.put(with_text(indexer._outline(each)) for each in waiting[start : start + 100])


def keys(database):
    return [key for (key,) in database.execute("SELECT DISTINCT conversation FROM epochs")]


def once_full(cache, state):
    wait_until(lambda: "indexing" not in search(cache, {"search": "the"})[1], cache.output, 600)
    row = {}
    for title, (query, has_hits) in SEARCHES.items():
        row[title], pages = map(list, zip(*(search(cache, query) for _ in range(REPEATS)), strict=True))
        verify(f"whether {query} has hits", any(summary["hits"] for summary in pages[0]["sessions"]), has_hits)
    return row | {
        "Peak RSS, MiB": peak_mib(cache.process.pid),
        "Index, MiB": (state / FILE_NAME).stat().st_size / 2**20,
    }
