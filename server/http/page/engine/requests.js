// How many sequences are in each stage, and a row for each that is open or has lately ended.

import { byId, element, setText } from "../dom.js";
import { number } from "../format.js";

const SHORTEST_SCALE = 256; // tokens

const rows = new Map(); // by sequence id; a row is kept so that its bar grows smoothly

export function showRequests({ stages, totals, sequences, ended, counters }) {
  const counts = Object.entries({ ...stages, done: totals.ended });
  byId("stages").replaceChildren(...counts.map(([stage, count]) => stageBox(stage, count)));
  showRows([...sequences, ...ended]);
  const phrases = Object.entries(counters).map(([name, count]) => `${number(count)} ${name}`);
  setText(byId("counters"), phrases.join(" · "));
}

function stageBox(stage, count) {
  return element("li", count ? stage : "", element("b", "", number(count)), stage);
}

function showRows(sequences) {
  const listed = new Set(sequences.map(({ id }) => id));
  for (const [id, row] of rows) {
    if (listed.has(id)) continue;
    row.node.remove();
    rows.delete(id);
  }
  const list = byId("sequences");
  const scale = Math.max(SHORTEST_SCALE, ...sequences.map(({ prompt, generated }) => prompt + generated));
  sequences.forEach((sequence, index) => {
    if (!rows.has(sequence.id)) rows.set(sequence.id, newRow(sequence.id));
    const row = rows.get(sequence.id);
    fillRow(row, sequence, scale);
    if (list.children[index] !== row.node) list.insertBefore(row.node, list.children[index]);
  });
}

function newRow(id) {
  const label = element("span", "stage");
  const segments = ["reusable", "used", "free", "generated"].map((colour) => element("i", colour));
  const counts = element("small", "");
  const node = element("div", "", element("small", "", `#${id}`), label, element("div", "bar", ...segments), counts);
  return { node, label, segments, counts };
}

function fillRow(row, { stage, prompt, cached, computed, generated }, scale) {
  const lengths = [cached, computed - cached, prompt - computed, generated];
  row.segments.forEach((segment, index) => {
    segment.style.width = `${(100 * lengths[index]) / scale}%`;
  });
  row.node.className = `sequence ${stage}`;
  setText(row.label, stage);
  setText(row.counts, `${number(prompt)} + ${number(generated)}`);
}
