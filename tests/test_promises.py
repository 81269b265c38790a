"""What a program written against the first release can rely on."""

import json
import subprocess
import sys

from tests.support.release import first_release

SURFACE = """
import inspect, json, click, itemfold
from itemfold.capture.publisher import Connection, Publisher
from itemfold.cli.main import main
from itemfold.observe.metrics import CacheMetrics, OperatorMetrics
from itemfold.state.format import CorruptState

def options(command, path):
    yield from (f"{path} {flag}" for each in command.params for flag in (*each.opts, each.envvar) if flag)
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from options(command.get_command(None, name), f"{path} {name}")

def members(kind):
    for name in (name for name in dir(kind) if name == "__init__" or not name.startswith("_")):
        member = getattr(kind, name)
        arguments = inspect.signature(member).parameters if inspect.isfunction(member) else ()
        yield from (f"{kind.__name__}.{name} {argument}" for argument in ("", *arguments))

public = [Connection, Publisher, *(getattr(itemfold, name) for name in itemfold.__all__)]
metrics = [family.name for kind in (CacheMetrics, OperatorMetrics) for family in kind().registry.collect()]
classes = [each for kind in filter(inspect.isclass, public) for each in members(kind)]
print(json.dumps([*options(main, ""), *classes, *metrics]))
"""


def surface(*before):
    script = "\n".join([*before, SURFACE])
    return set(json.loads(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout))


def test_every_flag_variable_class_argument_and_metric_is_still_there(tmp_path):
    first_release(tmp_path)
    released, now = surface(f"import sys; sys.path.insert(0, {str(tmp_path / 'operators')!r})"), surface()
    released = {name for name in released if "client_options" not in name}  # No doc named it.
    assert (released - now, len(released) < len(now)) == (set(), True)
