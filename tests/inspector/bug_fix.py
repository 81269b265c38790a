"""A conversation for a real server, in which a test fails, a file is edited and the test passes."""

import json

from tests.capture.oracle import text_of
from tests.support.appserver import call, reasoning, run_code, say

FILES = {
    "refund.sh": "refund() {\n  echo $((price - shipping))\n}\n",
    "test.sh": r"""price=4200 shipping=500; . ./refund.sh
if [ "$(refund)" = 4200 ]; then printf '\033[32mPASS\033[0m a lost parcel is refunded in full\n'; exit; fi
printf '\033[1;31mFAIL\033[0m a lost parcel is refunded in full\n  expected 4200, got %s\n' "$(refund)"; exit 1
""",
}
PATCH = """*** Begin Patch
*** Update File: refund.sh
@@ refund() {
-  echo $((price - shipping))
+  echo $((price))
 }
*** End Patch"""
PROMPT = "Order 4711 was refunded too little. Find out why, and fix it."
ANSWER = "`refund` kept the **shipping**, which a lost parcel should get back. The test passes now."


def script(shown):
    def run(command, call_id):
        arguments = {"cmd": command, "login": False}
        if any(item["type"] == "additional_tools" for item in shown):
            return run_code(f"text((await tools.exec_command({json.dumps(arguments)})).output)", call_id)
        return call("exec_command", arguments, call_id)

    start = max(index for index, item in enumerate(shown) if item.get("role") == "user")
    if text_of(shown[start]) != PROMPT:
        return [say("Two more orders:\n\n| Order | Owed |\n|---|--:|\n| 4690 | $5.00 |\n| 4702 | $7.50 |")]
    return [
        [reasoning("Run the refund's test first."), run("sh test.sh", "call_1")],
        [run(f"apply_patch <<'EOF'\n{PATCH}\nEOF", "call_2")],
        [run("sh test.sh", "call_3")],
        [say(ANSWER)],
    ][sum(item["type"].endswith("_output") for item in shown[start:])]


def converse(server):
    for name, text in FILES.items():
        (server.workspace / name).write_text(text)
    server.turn(thread := server.start_thread(sandbox="danger-full-access"), PROMPT)
    server.turn(thread, "Who else was short-changed?")
    return thread
