"""The Dockerfile, and a stand-in for its containers: the real command, on this machine's loopback."""

import json
import re
import shlex

import click

from itemfold.cli.main import main
from tests.deploy.tools import ROOT


def stages():
    """Each stage as a list of `(instruction, argument)`."""
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
    return [re.findall(r"^([A-Z]+) (.*)$", stage, re.M) for stage in re.split(r"^FROM .*$", text, flags=re.M)[1:]]


def image_environment():
    assert json.loads(dict(stages()[-1])["ENTRYPOINT"]) == ["itemfold"]
    pairs = (shlex.split(value)[0].split("=", 1) for instruction, value in stages()[-1] if instruction == "ENV")
    return {name: value for name, value in pairs if name != "PATH"}


def variables_read_by(arguments):
    command = main
    for name in arguments:
        if isinstance(command, click.Group):
            command = command.get_command(None, name)
    return {option.envvar for option in command.params} | {"ITEMFOLD_TOKEN"}


def local_environment(arguments, environment, mounts):
    """A container's environment, with paths moved to where `mounts` has them and the listener on loopback."""
    assert environment.keys() <= variables_read_by(arguments), "a variable that the command does not read"
    environment = image_environment() | environment
    assert environment["ITEMFOLD_HTTP_HOST"] == "0.0.0.0"
    for name, value in environment.items():
        if value.startswith("/") and mounts:
            (mount,) = (mount for mount in mounts if value.startswith(f"{mount}/"))
            environment[name] = str(mounts[mount] / value.removeprefix(f"{mount}/"))
    return environment | {"ITEMFOLD_HTTP_HOST": "127.0.0.1"}
