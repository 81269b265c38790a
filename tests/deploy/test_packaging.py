"""itemfold as users install it: each in an empty environment, and run away from the checkout."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.image import stages
from tests.deploy.tools import ROOT, output_of

pytestmark = pytest.mark.deploy


def empty_environment(path):
    output_of(sys.executable, "-m", "venv", path)
    return path / "bin"


def assert_works(programs, cwd):
    """The demo folds its sample, from a package that is not the checkout, and every command can be imported."""
    place = output_of(programs / "python", "-c", "import itemfold; print(itemfold.__file__)", cwd=cwd)
    assert place.startswith(str(programs.parent))
    assert (Path(place).parent / "inspector/index.html").is_file()
    for schema in (ROOT / "schemas").glob("*.json"):
        assert json.loads((Path(place).parent / "schemas" / schema.name).read_bytes())
    assert "dead-letters" in output_of(programs / "itemfold", "--help", cwd=cwd)
    load_all = "from itemfold.cli.main import COMMANDS, main; [main.get_command(None, name) for name in COMMANDS]"
    output_of(programs / "python", "-c", load_all, cwd=cwd)
    assert re.search(r"Echoes dropped +[1-9]", output_of(programs / "itemfold", "demo", cwd=cwd))


def test_the_wheel(tmp_path):
    programs = empty_environment(tmp_path / "environment")
    output_of(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    output_of(programs / "pip", "install", "--no-compile", *tmp_path.glob("itemfold-*.whl"))
    assert_works(programs, tmp_path)


def test_installing_the_last_commit_from_git(tmp_path):
    programs = empty_environment(tmp_path / "environment")
    output_of(programs / "pip", "install", "--no-compile", f"git+{ROOT.as_uri()}")
    assert_works(programs, tmp_path)


def test_the_images_build_stage_with_its_pinned_requirements(tmp_path):
    """No engine is needed to follow its COPY and RUN lines. `pip check` among them finds a missing pin."""
    source, target = tmp_path / "src", tmp_path / "opt"
    source.mkdir()
    admitted = (ROOT / ".dockerignore").read_text().split()
    for instruction, argument in stages()[0]:
        if instruction == "COPY":
            *names, destination = argument.split()
            for name in names:
                assert f"!{name}" in admitted
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / destination)
        elif instruction == "RUN":
            script = re.sub(r"^python\b", sys.executable, argument).replace("/opt/itemfold", str(target))
            output_of("sh", "-c", script, cwd=source)
    shutil.rmtree(source)
    assert_works(target / "bin", tmp_path)
