// A chat, an approval and two reconnections through React's `useStream`. `browser.py` runs it.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { JSDOM } from "jsdom";

const [apiUrl, apiKey, gate] = process.argv.slice(2);
globalThis.window = new JSDOM("", { url: apiUrl }).window;
globalThis.document = window.document;
globalThis.navigator ??= window.navigator;
const { createElement } = await import("react");
const { createRoot } = await import("react-dom/client");
const { useStream } = await import("@langchain/langgraph-sdk/react");

/** A page with the hook. `shown` has what each render made of the messages. */
function open(options) {
  const page = { shown: [], root: createRoot(document.createElement("div")) };
  function Chat() {
    page.stream = useStream({ apiUrl, apiKey, onThreadId: (id) => (page.thread = id), ...options });
    page.shown.push(page.stream.messages.map((message) => message.content));
    return null;
  }
  page.root.render(createElement(Chat));
  page.until = async (condition) => {
    for (const deadline = Date.now() + 60_000; !(page.stream && condition(page.stream)); ) {
      assert.ifError(page.stream?.error);
      assert.ok(Date.now() < deadline, `It did not come about: ${condition}`);
      await new Promise((resolve) => setTimeout(resolve, 10));
    }
  };
  page.ends = (text) => page.until((s) => !s.isLoading && s.messages.at(-1)?.content === text);
  return page;
}

function say(page, content, options = {}) {
  const message = { id: crypto.randomUUID(), type: "human", content };
  const optimisticValues = (old) => ({ ...old, messages: [...(old.messages ?? []), message] });
  return page.stream.submit({ messages: [message] }, { optimisticValues, ...options });
}

const chat = open({ assistantId: "agent", fetchStateHistory: true });
await chat.until(() => true);
await say(chat, "hello there", { streamSubgraphs: true, streamResumable: true });
await chat.ends("You said hello there");
assert.ok(chat.shown.every((texts) => texts.length <= 2), "No message shows twice.");
console.log("chat: ok");

const { parent_checkpoint } = chat.stream.getMessagesMetadata(chat.stream.messages[0]).firstSeenState;
await say(chat, "refund 7", { checkpoint: parent_checkpoint });
await chat.until((s) => !s.isLoading && s.interrupt);
assert.deepEqual(chat.stream.interrupt.value.action_requests[0].args, { order: 7 });
await chat.stream.submit(null, { command: { resume: { decisions: [{ type: "approve" }] } } });
await chat.ends("Done: Refunded 7");
assert.deepEqual(chat.shown.at(-1), ["refund 7", "", "Refunded 7", "Done: Refunded 7"]);
console.log("edit and approval: ok");

// The first connection breaks after a few events, and then the page is reloaded.
const requests = [];
async function breakingFetch(url, init) {
  const response = await fetch(url, init);
  requests.push(new Headers(init.headers).get("last-event-id"));
  if (!String(url).endsWith("/runs/stream")) return response;
  const reader = response.body.getReader();
  let text = "";
  const body = new ReadableStream({
    async pull(controller) {
      if (text.includes('{"before":2}')) {
        await new Promise((resolve) => setTimeout(resolve, 100));
        await reader.cancel();
        return controller.error(new TypeError("fetch failed"));
      }
      const { value } = await reader.read();
      text += new TextDecoder().decode(value);
      controller.enqueue(value);
    },
  });
  return new Response(body, response);
}
const [heard, reheard] = [[], []];
const tally = { assistantId: "tally", reconnectOnMount: true };
const callerOptions = { fetch: breakingFetch };
const first = open({ ...tally, callerOptions, onCustomEvent: (event) => heard.push(event) });
await first.until(() => true);
first.stream.submit({ items: ["a"], gate }, { streamMode: ["values"] });
await first.until(() => requests.some(Boolean));
const second = open({ ...tally, threadId: first.thread, onCustomEvent: (e) => reheard.push(e) });
await second.until(() => reheard.length === 3);
writeFileSync(gate, "");
const all = ["before", "after"].flatMap((when) => [0, 1, 2].map((n) => ({ [when]: n })));
for (const page of [first, second]) {
  await page.until((s) => !s.isLoading && s.values.items?.at(-1) === "A");
}
assert.deepEqual([heard, reheard], [all, all]);
console.log("reconnection: ok");
process.exit(0);
