// Draws the turns of the chat, and keeps the newest text in view.

import { byId, element, setText } from "../dom.js";
import { picture } from "./attachments.js";
import { footer } from "./footer.js";
import { MarkdownView } from "./markdown.js";

const NEAR_THE_END = 30; // pixels
const log = byId("messages");

// Shows the turn and scrolls to it. Returns a function that redraws it.
export function add(turn, actions) {
  const question = element("div", "user", turn.question);
  const pictures = element("div", "pictures", ...turn.images.map(picture));
  const thought = element("div", "thought markdown");
  const answer = element("div", turn.isCompletion ? "said plain" : "said markdown");
  const reply = element("div", "assistant", thought, answer, element("footer", ""));
  question.dir = "auto";
  if (turn.isCompletion) answer.dir = "auto"; // in Markdown, each block has its own direction
  const thoughtView = new MarkdownView(thought);
  const answerView = new MarkdownView(answer);

  function draw() {
    thoughtView.show(turn.thought);
    if (turn.isCompletion) setText(answer, turn.answer);
    else answerView.show(turn.answer);
    reply.ariaBusy = String(!turn.ending);
    reply.lastChild.replaceWith(footer(turn, actions));
  }

  log.append(element("div", "turn", pictures, question, reply));
  draw();
  scrollToEnd();
  log.scrollIntoView({ block: "nearest" }); // on a narrow screen the whole page scrolls too
  return () => keepingEndInView(draw);
}

export function removeLast() {
  log.lastChild.remove();
}

export function clear() {
  log.replaceChildren();
}

// A reader who has scrolled away from the end is left there.
function keepingEndInView(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
  change();
  if (wasAtEnd) scrollToEnd();
}

function scrollToEnd() {
  log.scrollTop = log.scrollHeight;
}
