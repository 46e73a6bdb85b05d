// The button that copies a block of code.

import { button, element } from "../dom.js";

const SHOW_OUTCOME_MS = 2000;

export function addCopyButton(pre) {
  const copyButton = button("Copy", async () => {
    copyButton.textContent = (await copy(pre)) ? "Copied" : "Could not copy";
    setTimeout(() => (copyButton.textContent = "Copy"), SHOW_OUTCOME_MS);
  });
  const frame = element("div", "code", copyButton);
  frame.dir = "ltr";
  pre.replaceWith(frame);
  frame.append(pre);
}

async function copy(pre) {
  try {
    // Without its last line break, a command that is pasted into a terminal does not run at once.
    await navigator.clipboard.writeText(pre.textContent.trimEnd());
    return true;
  } catch {
    // Browsers offer no `navigator.clipboard` to a page that comes from another host over plain HTTP.
    getSelection().selectAllChildren(pre);
    return document.execCommand("copy");
  }
}
