// Calls to the server. Whatever goes wrong on the way becomes a ServerError, in plain words.

import { keyHeaders } from "./key.js";

const NEEDS_KEY = "invalid_api_key";
const EVENT_PREFIX = "data: ";

export class ServerError extends Error {
  constructor(message, code = null) {
    super(code === NEEDS_KEY ? "the server needs its API key" : message);
    this.needsKey = code === NEEDS_KEY;
    this.isPromptTooLong = code === "context_length_exceeded";
  }
}

export async function getJson(path, signal) {
  const response = await call(path, { signal });
  return response.json().catch(connectionLost);
}

// Yields lists of server-sent events: all that have arrived together, so that a fast stream is drawn less often.
export async function* streamEvents(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { done, value } = await reader.read().catch(connectionLost);
    if (done) return;
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    const events = lines.filter((line) => line.startsWith(`${EVENT_PREFIX}{`));
    yield events.map((line) => JSON.parse(line.slice(EVENT_PREFIX.length)));
  }
}

export function connectionLost() {
  throw new ServerError("the connection to the server was lost");
}

async function call(path, options) {
  const response = await fetch(path, { ...options, headers: keyHeaders() }).catch(() => {
    throw new ServerError("the server is not responding");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error page is not JSON
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  throw new ServerError(message, body?.error?.code);
}
