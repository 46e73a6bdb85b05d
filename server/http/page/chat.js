// A chat, through the same API as any client's. A model without a chat template continues the text instead.

import { $, call, element, events, server } from "./api.js";

const MAX_TOKENS = 2048;
let history = [];
let running = null;

function request(text) {
  const common = {
    stream: true,
    stream_options: { include_usage: true },
    max_tokens: MAX_TOKENS,
    temperature: $("temperature").valueAsNumber,
    seed: $("seed").value ? $("seed").valueAsNumber : null,
  };
  if (!server.hasChatTemplate) return ["v1/completions", { ...common, prompt: text }];
  return ["v1/chat/completions", { ...common, messages: [...history, { role: "user", content: text }] }];
}

// Follows the end of the chat, unless the reader has scrolled away from it.
function write(place, ...content) {
  const log = $("messages");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  place.append(...content);
  if (following) log.scrollTop = log.scrollHeight;
}

async function answer(text, signal) {
  const [thought, said, note] = [element("p", "thought"), element("p", "said"), element("small", "")];
  write($("messages"), element("div", "user", text), element("div", "assistant", thought, said, note));
  const [chat, began] = [history, performance.now()];
  try {
    for await (const { choices, usage, error } of events(await call(...request(text), signal))) {
      if (error) throw new Error(error.message);
      const [{ delta, text: continued } = {}] = choices;
      if (delta?.reasoning_content) write(thought, delta.reasoning_content);
      if (delta?.content || continued) write(said, delta?.content ?? continued);
      if (usage) write(note, summary(usage, (performance.now() - began) / 1000));
    }
  } catch (error) {
    write(note, signal.aborted ? "stopped" : element("span", "error", error.message));
  }
  if (said.textContent) chat.push({ role: "user", content: text }, { role: "assistant", content: said.textContent });
}

function summary({ completion_tokens: made, prompt_tokens: read, prompt_tokens_details: details }, seconds) {
  return `${made} tokens in ${seconds.toFixed(1)} s · ${details.cached_tokens} of ${read} prompt tokens from the cache`;
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (running) return running.abort();
  if (!text.trim()) return;
  running = new AbortController();
  $("prompt").value = "";
  $("send").textContent = "Stop";
  await answer(text, running.signal);
  running = null;
  $("send").textContent = "Send";
};

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};

$("clear").onclick = () => {
  running?.abort();
  history = [];
  $("messages").replaceChildren();
};
