// The form in which a message is written. What is typed into it survives a reload.

import { byId } from "../dom.js";
import { load, save } from "../storage.js";
import * as attachments from "./attachments.js";

const form = byId("composer");
const message = byId("prompt");
const temperature = byId("temperature");
const seed = byId("seed");
const system = byId("system");
const systemBox = byId("system-box");
const fields = [message, system, temperature, seed];

// Stop is not Send under another label: the second half of a double click would cancel the first.
const sendButton = byId("send");
const stopButton = byId("stop");

export function start({ onSend, onStop, onNewChat }) {
  for (const field of fields) field.value = load(field.id) ?? field.defaultValue;
  systemBox.open = Boolean(system.value); // one that is in force should be in sight
  form.oninput = saveFields;
  attachments.start(focus);
  form.onsubmit = async (event) => {
    event.preventDefault();
    const images = await attachments.take();
    const text = message.value;
    if (!text.trim() && !images.length) return;
    setMessage("");
    onSend({ question: text, images });
  };
  message.onkeydown = sendOnEnter;
  stopButton.onclick = () => {
    onStop();
    focus();
  };
  byId("new-chat").onclick = onNewChat;
}

// An empty field is left out, so the server's default applies.
export function settings() {
  const filled = [temperature, seed].filter((field) => field.value);
  const sampling = Object.fromEntries(filled.map((field) => [field.id, field.valueAsNumber]));
  return { sampling, system: system.value.trim() };
}

export function setAnswering(isAnswering) {
  sendButton.disabled = isAnswering;
  stopButton.disabled = !isAnswering;
}

export function setIsChat(isChat) {
  message.placeholder = isChat ? "Ask something" : "Begin a text, for the model to continue";
  systemBox.hidden = !isChat;
}

// Whatever has been typed meanwhile stays, after the text.
export function putBack({ question, images }) {
  attachments.putBack(images);
  setMessage([question, message.value].filter(Boolean).join("\n"));
}

export function focus() {
  message.focus({ preventScroll: true });
}

function setMessage(text) {
  message.value = text;
  saveFields();
  focus();
}

function saveFields() {
  for (const field of fields) save(field.id, field.value);
}

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendButton.click(); // does nothing while it is disabled
}
