// Fetches the answer to one turn, through the same API as any client.

import { connectionLost, ServerError, streamEvents } from "../api.js";

export const MAX_TOKENS = 2048;

export const Ending = Object.freeze({
  FINISHED: "finished",
  TOKEN_LIMIT: "token limit",
  CONTEXT_FULL: "context full",
  CHAT_TOO_LONG: "chat too long",
  MESSAGE_TOO_LONG: "message too long",
  STOPPED: "stopped",
  PAGE_LEFT: "page left",
  FAILED: "failed",
});

// A turn is plain data, so that it can be saved.
export function newTurn({ question, images }, isCompletion) {
  return {
    question,
    images, // as data URLs
    isCompletion, // the model has no chat template, and continues the text instead
    thought: "",
    answer: "",
    finishReason: null,
    usage: null,
    seconds: null,
    error: null,
    ending: null, // until it has ended
  };
}

// Fills the turn in as its answer arrives, and calls `onProgress` whenever there is more.
// Whoever aborts the signal gives an Ending as the reason.
export async function fetchAnswer(turn, earlierTurns, settings, signal, onProgress) {
  const history = turn.isCompletion ? [] : earlierTurns.flatMap(asMessages);
  const { path, body } = request(turn, history, settings);
  const began = performance.now();
  try {
    for await (const events of streamEvents(path, body, signal)) {
      for (const event of events) addEvent(turn, event);
      onProgress();
    }
    if (!turn.usage) connectionLost(); // the usage is the last event, and a proxy may close a stream before it
    turn.seconds = (performance.now() - began) / 1000;
    turn.ending = endingOfStream(turn);
  } catch (error) {
    turn.error = error.message;
    turn.ending = signal.aborted ? signal.reason : endingOfError(error, history);
  }
}

function asMessages(turn) {
  if (!turn.answer) return []; // many chat templates insist that the roles alternate
  return [userMessage(turn), { role: "assistant", content: turn.answer }];
}

function userMessage({ question, images }) {
  if (!images.length) return { role: "user", content: question };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...parts, { type: "text", text: question }] };
}

function request(turn, history, { sampling, system }) {
  const common = { ...sampling, max_tokens: MAX_TOKENS, stream: true, stream_options: { include_usage: true } };
  if (turn.isCompletion) return { path: "v1/completions", body: { ...common, prompt: turn.question } };
  const opening = system ? [{ role: "system", content: system }] : [];
  const messages = [...opening, ...history, userMessage(turn)];
  return { path: "v1/chat/completions", body: { ...common, messages } };
}

function addEvent(turn, { choices, usage, error }) {
  if (error) throw new ServerError(error.message, error.code);
  if (usage) turn.usage = usage;
  for (const choice of choices) {
    turn.thought += choice.delta?.reasoning_content ?? "";
    turn.answer += choice.delta?.content ?? choice.text ?? "";
    turn.finishReason = choice.finish_reason;
  }
}

function endingOfStream({ finishReason, usage }) {
  if (finishReason === "stop") return Ending.FINISHED;
  if (finishReason !== "length") throw new ServerError(`the server ended it with "${finishReason}"`);
  return usage.completion_tokens < MAX_TOKENS ? Ending.CONTEXT_FULL : Ending.TOKEN_LIMIT;
}

function endingOfError(error, history) {
  if (!error.isPromptTooLong) return Ending.FAILED;
  return history.length ? Ending.CHAT_TOO_LONG : Ending.MESSAGE_TOO_LONG;
}
