// The server's API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { load, save } from "./storage.js";

export function keyHeaders() {
  const key = load("key");
  return key ? { Authorization: `Bearer ${key}` } : {};
}

// Call this when the server has refused a request. It resolves once a key has been entered.
export function askForKey() {
  const dialog = byId("lock");
  const field = byId("key");
  byId("key-refusal").hidden = !load("key");
  save("key", null);
  dialog.showModal();
  dialog.onclose = () => dialog.showModal(); // nothing works without a key, so Escape does not dismiss it
  return new Promise((resolve) => {
    dialog.onsubmit = (event) => {
      event.preventDefault();
      save("key", field.value);
      field.value = "";
      dialog.onclose = null;
      dialog.close();
      resolve();
    };
  });
}
