"""Making the broker's log cleaner compact the state topic, and checking that it has."""

import shutil
import struct
from contextlib import suppress

from itemfold.kafka.topics import topic_settings

EAGER = {"segment.ms": 200, "min.cleanable.dirty.ratio": 0, "delete.retention.ms": 1}
USUAL = topic_settings("state") | {"min.cleanable.dirty.ratio": 0.5}
BATCH_HEADER = struct.Struct(">8xi9xh34xi")
CONTROL = 0x20


def restore_after_compaction(trial):
    run = trial.run
    trial.arm("state written", "kill")
    name = trial.struck_at("state written")
    trial.instances[name].kill()
    trial.start(name)
    abandon_a_transaction(trial)
    trial.settle()
    written = places(run.read("state", isolation="read_uncommitted"))
    committed = run.read("state")
    aborted = written - places(committed)
    tombstones = places(record for record in committed if record.value() is None)
    assert len(aborted) > run.partitions
    assert tombstones

    def is_compacted():
        gone = (aborted | tombstones).isdisjoint(places(run.read("state", isolation="read_uncommitted")))
        return gone and has_empty_marker(trial)

    run.configure("state", EAGER)
    trial.wait(is_compacted, "the cleaner to remove aborted records and tombstones, and to empty a marker")
    # With the usual retention back, an older store would be trusted to have seen those tombstones.
    for instance in trial.instances.values():
        instance.kill()
    for name in "abc":
        shutil.rmtree(run.state_dir(name), ignore_errors=True)
    run.configure("state", USUAL)
    for name in trial.instances:
        trial.start(name)
    trial.wait(lambda: trial.total("itemfold_restored_records_total"), "a restore")


def abandon_a_transaction(trial):
    """Its marker is the last of its producer, which the cleaner keeps as an empty batch."""
    settings = {"transactional.id": f"{trial.run.prefix}.abandoned"}
    producer = trial.run.producer(**settings)
    producer.init_transactions(60)
    producer.begin_transaction()
    for partition in range(trial.run.partitions):
        producer.produce(trial.run.topic("state"), b"never committed", b"checkpoint", partition=partition)
    assert producer.flush(60) == 0
    trial.run.producer(**settings).init_transactions(60)


def places(records):
    return {(record.partition(), record.offset()) for record in records}


def has_empty_marker(trial):
    """Clients hide these, so look in the broker's files."""
    for segment in trial.broker.directory.glob(f"data/{trial.run.topic('state')}-*/*.log"):
        with suppress(FileNotFoundError):
            data, position = segment.read_bytes(), 0
            while position + BATCH_HEADER.size <= len(data):
                length, attributes, records = BATCH_HEADER.unpack_from(data, position)
                if attributes & CONTROL and not records:
                    return True
                position += 12 + length
    return False
