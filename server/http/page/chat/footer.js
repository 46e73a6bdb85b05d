// The lines under an answer: how it ended, what it took, and what the user can do next.

import { button, element } from "../dom.js";
import { number } from "../format.js";
import { Ending, MAX_TOKENS } from "./answer.js";

export function footer(turn, actions) {
  const node = element("footer", "", ...explainEnding(turn, actions));
  if (turn.seconds !== null) node.append(element("small", "", describeUsage(turn)));
  return node;
}

function explainEnding(turn, actions) {
  const hasText = Boolean(turn.thought || turn.answer);
  const retry = button("Retry", actions.retry);
  const edit = button("Edit", actions.edit);
  switch (turn.ending) {
    case null:
      return hasText ? [] : [element("small", "", "Waiting for the first token…")];
    case Ending.FINISHED:
      return [];
    case Ending.TOKEN_LIMIT:
      return [warning(`Cut off at ${number(MAX_TOKENS)} tokens, the most that this page asks for.`)];
    case Ending.CONTEXT_FULL:
      return [warning("Cut off: the model's context is full."), button("Start a new chat", actions.newChat)];
    case Ending.CHAT_TOO_LONG:
      return [
        error("With this message, the chat is too long for the model."),
        button("Send it in a new chat", actions.sendInNewChat),
        edit,
      ];
    case Ending.MESSAGE_TOO_LONG:
      return [error(`This message is too long: ${turn.error}.`), edit];
    case Ending.STOPPED:
      return [warning("Stopped."), retry, edit];
    case Ending.PAGE_LEFT:
      return [warning("Interrupted when the page was left or reloaded."), retry, edit];
    case Ending.FAILED:
      return [error(`${hasText ? "The answer broke off" : "No answer"}: ${turn.error}.`), retry, edit];
  }
}

function describeUsage({ usage, seconds }) {
  const generated = number(usage.completion_tokens);
  const cached = number(usage.prompt_tokens_details.cached_tokens);
  const prompt = number(usage.prompt_tokens);
  return `${generated} tokens in ${seconds.toFixed(1)} s · ${cached} of ${prompt} prompt tokens from the cache`;
}

function warning(text) {
  return element("p", "warning", text);
}

function error(text) {
  return element("p", "error", text);
}
