// The KV cache, as a grid of cells that fill from the left.

import { byId, element, setText } from "../dom.js";
import { number } from "../format.js";

const CELL_COUNT = 480; // the stylesheet lays them out as 8 rows of 60

const cells = Array.from({ length: CELL_COUNT }, () => element("i", "free"));
byId("pool").append(...cells);

export function showPool({ used, reusable, free }) {
  const cellsFor = (tokens) => Math.ceil((CELL_COUNT * tokens) / (used + reusable + free));
  const usedEnd = cellsFor(used);
  const reusableEnd = usedEnd + cellsFor(reusable);
  cells.forEach((cell, index) => {
    if (index < usedEnd) cell.className = "used";
    else if (index < reusableEnd) cell.className = "reusable";
    else cell.className = "free";
  });
  setText(byId("used"), number(used));
  setText(byId("reusable"), number(reusable));
  setText(byId("free"), number(free));
}
