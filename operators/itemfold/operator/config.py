"""The operator's settings."""

from dataclasses import dataclass
from pathlib import Path

from itemfold.core.settings import Settings
from itemfold.kafka.connection import Connection


@dataclass(frozen=True, kw_only=True)
class OperatorConfig:
    connection: Connection
    settings: Settings
    state_dir: Path
    http_host: str
    http_port: int
    instance_id: str | None
    commit_interval_ms: int
    session_timeout_ms: int
    idle_retention_ms: int
    erased_retention_ms: int
    stuck_seconds: float
    cache_rows: int
    compression: str | None
    cloudevents: bool
    accept_input_gap: bool

    @property
    def group_id(self) -> str:
        return f"{self.connection.prefix}.operator"

    @property
    def heartbeat_ms(self) -> int:
        return min(self.session_timeout_ms // 4, 1000)

    def transactional_id(self, partition: int) -> str:
        """Return the partition's own transactional id, so that whoever starts on a partition fences whoever had it."""
        return f"{self.group_id}.{partition}"

    def store_path(self, partition: int) -> Path:
        return self.state_dir / f"partition-{partition}.sqlite"
