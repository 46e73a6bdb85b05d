// Asks the server for a snapshot four times a second, and not at all while the tab is hidden.

import { getJson } from "../api.js";
import { askForKey } from "../key.js";

const INTERVAL_MS = 250;
const PATIENCE_MS = 3000; // a frozen server accepts the connection, and then says nothing

export async function watchServer({ onSnapshot, onFailure }) {
  while (true) {
    await untilVisible();
    try {
      onSnapshot(await getJson("live", AbortSignal.timeout(PATIENCE_MS)));
    } catch (error) {
      onFailure(error.message);
      if (error.needsKey) await askForKey();
    }
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
