"""Every fault. Each makes sure that it has struck, and leaves the instances running."""

import shutil
import signal
from functools import partial

import psutil

from tests.faults.compaction import restore_after_compaction
from tests.faults.launcher import COMMIT_STEPS, RESTORE_STEPS
from tests.support.proxy import END_TXN, PRODUCE, lose_answer, lose_request

RESTARTS = "itemfold_partition_restarts_total"
REBUILDS = "itemfold_state_rebuilds_total"
COMMITS = "itemfold_commit_duration_seconds_count"


def strike(trial, step, action):
    """Return the name of the instance that was struck."""
    if step in RESTORE_STEPS:
        restart_without_state(trial, before_start=lambda: trial.arm(step, action))
    else:
        trial.arm(step, action)
    return trial.struck_at(step)


def kill_at(step, trial):
    name = strike(trial, step, "kill")
    assert trial.instances[name].process.wait(60) == -signal.SIGKILL
    if trial.random.random() < 0.25:
        trial.wait_until_folded_by(trial.instances.keys() - {name})
    trial.start(name)


def restart_without_state(trial, before_start=lambda: None):
    name = trial.anyone()
    trial.instances[name].kill()
    shutil.rmtree(trial.run.state_dir(name))
    before_start()
    return trial.start(name)


def zombie_at(step, trial):
    """It sleeps past its session, the others commit in its place, and it wakes to carry on where it was."""
    name = strike(trial, step, "freeze")
    zombie = psutil.Process(trial.instances[name].process.pid)
    trial.wait(lambda: zombie.status() == psutil.STATUS_STOPPED, "the instance to stop")
    trial.wait_until_folded_by(others := trial.instances.keys() - {name})
    for other in map(trial.instances.get, others):
        if other.samples("itemfold_restoring"):
            wait_for_rise(trial, partial(other.metric, COMMITS), "a commit in the zombie's place", by=4)
    zombie.resume()


def wait_for_rise(trial, measure, what, by=1):
    before = measure()
    trial.wait(lambda: measure() >= before + by, what)


def commit_times_out_at(step, trial):
    trial.arm(step, "time out")
    trial.struck_at(step)


def cut_once(trial, api, cut):
    with trial.proxy.once(api, cut) as struck:
        trial.wait(struck.is_set, "a request to cut")


def go_silent(trial):
    """No write is answered until a commit's deadline has passed. Then they all arrive, late."""
    with trial.proxy.holding(PRODUCE):
        wait_for_rise(trial, partial(trial.total, RESTARTS), "a commit to be given up")


def kill_broker(trial):
    api = trial.random.choice([PRODUCE, END_TXN])
    with trial.proxy.holding(api) as held:
        trial.wait(lambda: held, "a transaction to be open")
        trial.broker.kill()
    assert trial.broker.process.returncode == -signal.SIGKILL
    trial.broker.start()


def add_or_remove_instance(trial):
    if "c" in trial.instances:
        assert trial.instances.pop("c").stop() == 0
    else:
        trial.start("c")


def replace_instance(trial):
    name = trial.anyone()
    assert trial.instances[name].stop() == 0
    trial.wait_until_folded_by(trial.instances.keys() - {name})
    trial.start(name)


def delete_state(trial):
    instance = restart_without_state(trial)
    trial.wait(lambda: instance.metric(REBUILDS, reason="missing"), "a rebuild")


def corrupt_state(trial, tries=3):
    name = trial.anyone()
    trial.instances[name].kill()
    for path in trial.run.state_dir(name).glob("partition-*"):
        intact = trial.random.choice([0, 16, 100])  # Nothing, SQLite's magic string, or its whole header.
        path.write_bytes(path.read_bytes()[:intact] + trial.random.randbytes(path.stat().st_size))
    instance = trial.start(name)
    trial.settle()
    if not instance.metric(REBUILDS, reason="corrupt"):  # It came back to other partitions.
        assert tries > 1, "the damage was never noticed"
        corrupt_state(trial, tries - 1)


ZOMBIE_STEPS = ("transaction begun", "state written", "about to commit", "committed", "about to fence", "restoring")

FAULTS = {
    **{f"SIGKILL: {step}": partial(kill_at, step) for step in (*COMMIT_STEPS, *RESTORE_STEPS)},
    **{f"zombie: {step}": partial(zombie_at, step) for step in ZOMBIE_STEPS},
    "instance added or removed": add_or_remove_instance,
    "cut: commit request lost": partial(cut_once, api=END_TXN, cut=lose_request),
    "cut: commit answer lost": partial(cut_once, api=END_TXN, cut=lose_answer),
    "cut: write answer lost": partial(cut_once, api=PRODUCE, cut=lose_answer),
    "commit times out, not made": partial(commit_times_out_at, "about to commit"),
    "commit times out, yet made": partial(commit_times_out_at, "committed"),
    "instance stopped and started": replace_instance,
    "state directory deleted": delete_state,
    "state directory corrupted": corrupt_state,
    "broker killed and restarted": kill_broker,
    "restore after compaction": restore_after_compaction,
}
TOO_SLOW_TO_REPEAT = {"writes held past the commit deadline": go_silent}
