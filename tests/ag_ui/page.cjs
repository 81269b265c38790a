// One HttpAgent, as a page would hold it. Each line of input connects it anew, and all that it sees is printed,
// with its length in place of a long string.
const { HttpAgent } = require("@ag-ui/client");
const shorten = (_, value) => (typeof value === "string" && value.length > 10000 ? value.length : value);
const print = (what) => console.log(JSON.stringify(what, shorten));
console.warn = console.error = (...words) => print({ warning: words.join(" ") });

const agent = new HttpAgent({ url: "" });
agent.subscribe({
  onEvent: ({ event }) => print({ event }),
  onMessagesChanged: ({ messages }) => print({ messages }),
});

(async () => {
  let running;
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    await agent.detachActiveRun();
    await running;
    Object.assign(agent, JSON.parse(line));
    running = agent.runAgent().then(
      () => print({ ended: true }),
      (error) => print({ warning: String(error), ended: true }),
    );
  }
  process.exit();
})();
