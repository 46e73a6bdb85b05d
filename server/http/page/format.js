// Numbers, as the page writes them.

export function number(value) {
  return Math.round(value).toLocaleString("en");
}

export function percent(share) {
  return `${Math.round(100 * share)}%`;
}
