// The engine, live. It is asked four times a second, and not at all while the tab is hidden.

import { $, call, element, server } from "./api.js";

const INTERVAL = 250;
const SPEED_OVER = 6; // snapshots
const LINGER = 4000; // for which a request that has ended stays in the list
const MOST_ENDED = 8;

const number = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;

const cells = Array.from({ length: 480 }, () => element("i", "free"));
const speeds = Array(120).fill(0);
const rows = new Map(); // by id
let samples = [];

function showSpeed(generated, now) {
  if (generated < samples.at(-1)?.generated) samples = []; // another server has taken the port
  samples = [...samples.slice(-SPEED_OVER), { generated, now }];
  const speed = (1000 * (generated - samples[0].generated)) / (now - samples[0].now || 1);
  speeds.shift();
  speeds.push(speed);
  const top = Math.max(...speeds, 1);
  $("speed").value = number(speed);
  $("history").setAttribute("d", `M-2,42 ${speeds.map((own, x) => `L${x},${39 - (37 * own) / top}`).join(" ")} H121 V42`);
}

function showPool(pool) {
  const share = (tokens) => Math.ceil((cells.length * tokens) / (pool.used + pool.reusable + pool.free));
  const [used, reusable] = [share(pool.used), share(pool.reusable)];
  cells.forEach((cell, at) => (cell.className = at < used ? "used" : at < used + reusable ? "reusable" : "free"));
  for (const [name, tokens] of Object.entries(pool)) $(name).textContent = number(tokens);
}

function showServers(servers) {
  const line = ({ url, role, load }) =>
    element(
      "div",
      load === null ? "server down" : "server",
      element("span", "stage", role.toLowerCase()),
      element("span", "", url),
      element("b", "", load === null ? "down" : `${number(load)} running`),
    );
  $("servers").replaceChildren(...servers.map(line));
}

function showStages(stages) {
  const box = ([name, count]) => element("li", count ? name : "", element("b", "", number(count)), name);
  $("stages").replaceChildren(...Object.entries(stages).map(box));
}

function newRow(id) {
  const parts = ["reusable", "used", "free", "generated"].map((name) => element("i", name));
  const [label, counts] = [element("span", "stage"), element("small", "")];
  const node = element("div", "", element("small", "", `#${id}`), label, element("div", "bar", ...parts), counts);
  return { node, parts, label, counts };
}

// A request that is no longer listed has ended, unless the list has been cut short.
function showSequences(sequences, isComplete, now) {
  for (const sequence of sequences) {
    if (!rows.has(sequence.id)) rows.set(sequence.id, newRow(sequence.id));
    Object.assign(rows.get(sequence.id), sequence, { seen: now });
  }
  const ended = [...rows.values()].filter((row) => row.seen < now).sort((a, b) => b.seen - a.seen);
  ended.forEach((row, at) => {
    row.stage = "done";
    if (isComplete && at < MOST_ENDED && now - row.seen < LINGER) return;
    rows.delete(row.id);
    row.node.remove();
  });
  const longest = Math.max(256, ...[...rows.values()].map((row) => row.prompt + row.generated));
  for (const { node, parts, label, counts, stage, prompt, cached, computed, generated } of rows.values()) {
    const lengths = [cached, computed - cached, prompt - computed, generated];
    parts.forEach((part, at) => (part.style.width = `${(100 * lengths[at]) / longest}%`));
    node.className = `sequence ${stage}`;
    label.textContent = stage;
    counts.textContent = `${number(prompt)} + ${number(generated)}`;
    if (!node.isConnected) $("sequences").append(node);
  }
}

function showStatus(trouble) {
  $("status").textContent = trouble ?? "live";
  $("status").className = trouble ? "" : "live";
}

function show(live, now) {
  const { generated, drafted, accepted, ended } = live.totals;
  const open = Object.values(live.stages).reduce((sum, count) => sum + count);
  server.hasChatTemplate = live.has_chat_template;
  $("prompt").placeholder = live.has_chat_template ? "Ask something" : "Begin a text, for the model to continue";
  $("model").textContent = live.model;
  showStatus(live.trouble);
  showSpeed(generated, now);
  $("accepted").value = drafted ? percent(accepted / drafted) : "–";
  $("drafted").textContent = drafted ? `of ${number(drafted)} drafts` : "none drafted";
  $("hits-card").hidden = $("pool-card").hidden = !live.pool; // a router has servers instead
  $("servers-card").hidden = !live.servers;
  if (live.pool) {
    $("hits").value = percent(live.hit_rate);
    showPool(live.pool);
  } else showServers(live.servers);
  showStages({ ...live.stages, done: ended });
  showSequences(live.sequences, live.sequences.length === open, now);
  const counters = Object.entries(live.counters).map(([name, count]) => `${number(count)} ${name}`);
  $("counters").textContent = counters.join(" · ");
}

$("pool").append(...cells);
for (;;) {
  if (document.hidden) samples = [];
  else {
    try {
      show(await (await call("live")).json(), performance.now());
    } catch (error) {
      showStatus(error instanceof TypeError ? "the server does not answer" : error.message);
    }
  }
  await new Promise((resolve) => setTimeout(resolve, INTERVAL));
}
