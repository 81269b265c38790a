"""Makes the README's picture, from a real server and a scripted model: `make screenshot`."""

import tempfile
from pathlib import Path

from tests.inspector import bug_fix
from tests.inspector.browser import launched
from tests.inspector.process import inspecting
from tests.support.appserver import AppServer, ScriptedModel, model
from tests.support.deployment import ITEMFOLD

PICTURE = Path(__file__).parents[2] / "docs/inspector.png"
USAGE = {"input_tokens": 9200, "input_tokens_details": {"cached_tokens": 6400}, "output_tokens": 310}


def record(folder):
    model.USAGE = USAGE | {"total_tokens": USAGE["input_tokens"] + USAGE["output_tokens"]}
    out = folder / "order.jsonl"
    tap = ITEMFOLD, "tap", "--session", "order-4711", "--label", "tenant=acme", "--out", out, "--"
    with ScriptedModel(bug_fix.script) as scripted, AppServer(folder, scripted, wrapper=tap) as server:
        thread = bug_fix.converse(server)
        server.turn(server.request("thread/fork", threadId=thread)["thread"]["id"], "And last month?")
        server.stop()
    out.write_text(out.read_text().replace(str(server.workspace), "/srv/shop"))
    return out


def main():
    with tempfile.TemporaryDirectory() as folder, inspecting(record(Path(folder))) as url, launched() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 780})
        page.goto(f"{url}#/sessions/order-4711/transcript")
        page.get_by_text("The test passes now").wait_for()
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
