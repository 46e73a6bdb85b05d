// What both halves of the page share: elements, and calls to the server with its API key.

export const $ = (id) => document.getElementById(id);
export const server = { hasChatTemplate: true };

// A string among the children becomes a text node, never markup.
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

let asking = null;

function askForKey() {
  if (sessionStorage.key) $("key-note").textContent = "That key was not accepted.";
  $("lock").showModal();
  return new Promise((resolve) => {
    $("lock").onclose = () => $("lock").showModal();
    $("lock").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.key = $("key").value;
      $("key").value = "";
      $("lock").onclose = asking = null;
      $("lock").close();
      resolve();
    };
  });
}

export async function call(path, body, signal) {
  for (;;) {
    const headers = sessionStorage.key ? { Authorization: `Bearer ${sessionStorage.key}` } : {};
    const post = body && { method: "POST", body: JSON.stringify(body) };
    const response = await fetch(path, { headers, signal, ...post });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => null);
      throw new Error(refusal?.error?.message ?? `HTTP ${response.status}`);
    }
    await (asking ??= askForKey());
  }
}

// The data of a stream's server-sent events.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
