import pytest

from tests.cache.archive.replicas import Cache, Topics


@pytest.fixture
def topics():
    return Topics()


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
async def new_cache(topics, archive, tmp_path):
    """Start a cache with an empty disk."""
    caches = []

    async def start(location=archive, **settings):
        caches.append(Cache(topics, tmp_path / f"cache-{len(caches)}", location))
        return await caches[-1].start(**settings)

    yield start
    for cache in caches:
        await cache.kill()
