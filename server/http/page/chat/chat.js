// The chat: its turns, and what the user can do with them. It is kept until the tab closes.

import { load, save } from "../storage.js";
import { Ending, fetchAnswer, newTurn } from "./answer.js";
import * as composer from "./composer.js";
import * as transcript from "./transcript.js";

let turns = [];
let hasChatTemplate = true;
let running = null; // the AbortController of the answer that is being written

// What a turn's buttons do. Only the last turn shows any, and only once it has ended.
const actions = {
  retry: () => send(takeBackLastMessage()),
  edit: () => composer.putBack(takeBackLastMessage()),
  newChat,
  sendInNewChat() {
    const message = takeBackLastMessage();
    newChat();
    send(message);
  },
};

export function startChat() {
  composer.start({ onSend: send, onStop: stop, onNewChat: newChat });
  turns = load("turns") ?? [];
  for (const turn of turns) {
    turn.images ??= []; // an earlier version of the page may have saved it
    turn.ending ??= Ending.PAGE_LEFT;
    transcript.add(turn, actions);
  }
  // The browser is about to cut the stream, which would look like a fault of the server.
  window.addEventListener("beforeunload", () => running?.abort(Ending.PAGE_LEFT));
  window.addEventListener("pagehide", saveTurns); // with what has come of an unfinished answer
}

export function setHasChatTemplate(value) {
  hasChatTemplate = value;
  composer.setIsChat(value);
}

async function send(message) {
  const earlierTurns = [...turns];
  const turn = newTurn(message, !hasChatTemplate);
  turns.push(turn);
  saveTurns();
  const redraw = transcript.add(turn, actions);
  running = new AbortController();
  composer.setAnswering(true);
  await fetchAnswer(turn, earlierTurns, composer.settings(), running.signal, redraw);
  running = null;
  composer.setAnswering(false);
  redraw();
  saveTurns();
}

function stop() {
  running?.abort(Ending.STOPPED);
}

function takeBackLastMessage() {
  const { question, images } = turns.pop();
  saveTurns();
  transcript.removeLast();
  return { question, images };
}

function newChat() {
  stop();
  turns = [];
  saveTurns();
  transcript.clear();
  composer.focus();
}

function saveTurns() {
  save("turns", turns);
}
