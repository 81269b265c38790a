"""`itemfold`, with a tripwire at each step of a commit and of a restore: `python launcher.py ORDERS run ...`.

A file named `<step>` in the directory ORDERS holds an action. The first process to reach that step takes the file,
by renaming it to `<step>.<pid>`, and acts: `kill`, `freeze`, or `time out`.
"""

import os
import signal
import sys
from contextvars import ContextVar
from pathlib import Path

from aiokafka import AIOKafkaProducer
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.transaction import EndTxnRequest

from itemfold.cli.main import main
from itemfold.operator.config import OperatorConfig
from itemfold.operator.restore import Restore
from itemfold.operator.transactions import Transactions
from itemfold.state.store import LocalStore

COMMIT_STEPS = (
    "transaction begun",
    "an output written",
    "state written",
    "offset written",
    "about to commit",
    "commit in flight",
    "committed",
    "about to save locally",
    "saved locally",
)
RESTORE_STEPS = ("about to fence", "fenced", "restoring", "about to save a restore", "restored")

restoring = ContextVar("restoring", default=False)
has_outputs = ContextVar("has_outputs", default=False)


def is_armed(step):
    return (ORDERS / step).exists()


def reach(step):
    try:
        action = (ORDERS / step).read_text()
        (ORDERS / step).rename(ORDERS / f"{step}.{os.getpid()}")
    except FileNotFoundError:
        return
    if action == "time out":
        raise TimeoutError
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[action])


def around(owner):
    """Replace the method of this name. The replacement is given the original first."""

    def replace(wrapper):
        original = getattr(owner, wrapper.__name__)
        setattr(owner, wrapper.__name__, lambda *args, **options: wrapper(original, *args, **options))

    return replace


def note_outputs():
    @around(Transactions)
    async def commit(original, transactions, *args):
        has_outputs.set(transactions.size_bytes > 0)
        return await original(transactions, *args)


def lay_tripwires():
    @around(AIOKafkaProducer)
    async def start(original, producer):
        reach("about to fence")
        await original(producer)
        reach("fenced")

    @around(AIOKafkaProducer)
    async def begin_transaction(original, producer):
        await original(producer)
        if has_outputs.get():  # One that only moves the group's offset has nothing to repeat.
            reach("transaction begun")

    @around(AIOKafkaProducer)
    async def send_batch(original, producer, batch, topic, **options):
        delivery = await original(producer, batch, topic, **options)
        if is_armed(step := "state written" if topic.endswith(".state") else "an output written"):
            await delivery
            reach(step)
        return delivery

    @around(AIOKafkaProducer)
    async def send_offsets_to_transaction(original, *args):
        await original(*args)
        reach("offset written")

    @around(AIOKafkaProducer)
    async def commit_transaction(original, producer):
        reach("about to commit")
        await original(producer)
        reach("committed")

    @around(AIOKafkaConnection)
    def send(original, connection, request, *args, **options):
        answer = original(connection, request, *args, **options)
        if isinstance(request, EndTxnRequest):
            reach("commit in flight")
        return answer

    @around(Restore)
    async def run(original, *args, **options):
        before = restoring.set(True)
        try:
            return await original(*args, **options)
        finally:
            restoring.reset(before)

    @around(LocalStore)
    def write(original, store, changes):
        original(store, changes)
        if changes and restoring.get():
            reach("restoring")

    @around(LocalStore)
    def commit(original, *args):
        reach("about to save a restore" if restoring.get() else "about to save locally")
        original(*args)
        reach("restored" if restoring.get() else "saved locally")


def break_fencing():
    @around(OperatorConfig)
    def transactional_id(original, *args):
        return f"{original(*args)}.{os.getpid()}"


if __name__ == "__main__":
    ORDERS = Path(sys.argv.pop(1))
    note_outputs()
    lay_tripwires()
    if os.environ.get("BREAK_FENCING"):
        break_fencing()
    main()
