"""Makes the README's picture, from a real server and a scripted model: `make screenshot`."""

import tempfile
from pathlib import Path

from tests.capture.oracle import text_of
from tests.inspector.browser import chromium
from tests.inspector.process import inspecting
from tests.support.appserver import AppServer, ScriptedModel, call, reasoning, say
from tests.support.deployment import ITEMFOLD

PICTURE = Path(__file__).parents[2] / "docs/inspector.png"
ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "The refund log is outside the workspace."}
SCRIPT = {
    "Order 4711 never arrived. What happened to it?": [
        [reasoning("Look the order up before answering."), call("lookup", {"q": "order 4711"})],
        [say("The carrier lost it on Tuesday. I can send a replacement, or refund the order.")],
    ],
    "Refund it, please.": [
        [call("exec_command", {"cmd": "echo refunded 4711", "login": False, **ESCALATED})],
        [say("Order 4711 is refunded. The money should be back within three days.")],
    ],
    "What would a replacement have cost?": [[say("Nothing: the carrier pays for lost parcels.")]],
}


def script(shown):
    start = max(index for index, item in enumerate(shown) if item.get("role") == "user")
    return SCRIPT[text_of(shown[start])][sum(item["type"].endswith("_output") for item in shown[start:])]


def answer(request):
    return {"decision": "accept"} if "Approval" in request["method"] else {"success": True, "contentItems": []}


def record(folder):
    """The second turn is on a thread that was rebuilt, and the third in a fork."""
    out, (first, second, third) = folder / "order.jsonl", SCRIPT
    tap = ITEMFOLD, "tap", "--session", "order-4711", "--label", "tenant=acme", "--out", out, "--"
    with ScriptedModel(script) as model, AppServer(folder, model, wrapper=tap, answer=answer) as server:
        server.turn(server.start_thread(), first)
        said = [m["params"]["item"] for m in server.received if m.get("method") == "rawResponseItem/completed"]
        thread = server.start_thread(approvalPolicy="on-request")
        server.request("thread/inject_items", threadId=thread, items=said)
        server.turn(thread, second)
        server.turn(server.request("thread/fork", threadId=thread)["thread"]["id"], third)
        server.stop()
    return out


def main():
    with tempfile.TemporaryDirectory() as folder, inspecting(record(Path(folder))) as url, chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 680})
        page.goto(f"{url}#/sessions/order-4711/transcript")
        page.get_by_text("is refunded").wait_for()
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
