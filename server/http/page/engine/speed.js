// Tokens per second, as a figure and as a chart of the last half minute.

import { byId, setText } from "../dom.js";
import { number } from "../format.js";

const AVERAGE_OVER_MS = 1500;
const CHART_WIDTH = 120; // as in the chart's viewBox; one unit for each snapshot
const CHART_HEIGHT = 40;

const speeds = Array(CHART_WIDTH + 1).fill(0);
let samples = [];

export function showSpeed(generated) {
  const speed = measure(generated, performance.now());
  speeds.shift();
  speeds.push(speed);
  setText(byId("speed"), number(speed));
  byId("history").setAttribute("d", chartPath());
}

function measure(generated, now) {
  const hasRestarted = generated < samples.at(-1)?.generated;
  if (hasRestarted) samples = [];
  const latest = samples.at(-1);
  samples = samples.filter((sample) => sample === latest || now - sample.time <= AVERAGE_OVER_MS);
  const [oldest] = samples;
  samples.push({ generated, time: now });
  return oldest ? (1000 * (generated - oldest.generated)) / (now - oldest.time) : 0;
}

// The shape is closed outside the viewBox, so that only its top edge is seen as a line.
function chartPath() {
  const top = Math.max(...speeds, 1);
  const heightOf = (speed) => 1 + ((CHART_HEIGHT - 3) * speed) / top;
  const points = speeds.map((speed, x) => `L${x},${CHART_HEIGHT - heightOf(speed)}`);
  const below = CHART_HEIGHT + 2;
  return `M-2,${below} ${points.join(" ")} H${CHART_WIDTH + 2} V${below}`;
}
