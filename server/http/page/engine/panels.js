// Shows a snapshot of the engine, or that the last one is out of date.

import { byId, element, setText } from "../dom.js";
import { number, percent } from "../format.js";
import { showPool } from "./pool.js";
import { showRequests } from "./requests.js";
import { showSpeed } from "./speed.js";

let lastUpdate = null;

export function showSnapshot(snapshot) {
  const isRouter = Boolean(snapshot.servers);
  lastUpdate = new Date();
  byId("engine").className = isRouter ? "of-router" : "of-engine";
  byId("stale").hidden = true;
  setText(byId("model"), snapshot.model);
  showStatus(snapshot.trouble);
  showSpeed(snapshot.totals.generated);
  showDrafts(snapshot.totals);
  showRequests(snapshot);
  if (isRouter) {
    byId("servers").replaceChildren(...snapshot.servers.map(serverLine));
  } else {
    setText(byId("hits"), percent(snapshot.hit_rate));
    showPool(snapshot.pool);
  }
}

export function showStale(reason) {
  showStatus(reason);
  byId("engine").classList.add("stale");
  setText(byId("speed"), "–");
  if (!lastUpdate) return;
  setText(byId("stale"), `These figures are stale. They were last updated at ${lastUpdate.toLocaleTimeString()}.`);
  byId("stale").hidden = false;
}

function showStatus(trouble) {
  setText(byId("status"), trouble ?? "live");
  byId("status").classList.toggle("live", !trouble);
}

function showDrafts({ drafted, accepted }) {
  setText(byId("accepted"), drafted ? percent(accepted / drafted) : "–");
  setText(byId("drafted"), drafted ? `of ${number(drafted)} drafts` : "none drafted");
}

function serverLine({ url, role, load }) {
  const isDown = load === null;
  return element(
    "div",
    isDown ? "server down" : "server",
    element("span", "stage", role.toLowerCase()),
    element("span", "", url),
    element("b", "", isDown ? "down" : `${number(load)} running`),
  );
}
