// Values that outlive a reload, but not the tab.
// If the browser's storage is blocked or full, they last only until the next reload.

const PREFIX = "actors-engine.";
const inMemory = new Map();

export function save(name, value) {
  inMemory.set(name, value);
  try {
    sessionStorage.removeItem(PREFIX + name); // if the new value does not fit, the old one must not come back
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    // The copy in memory will do.
  }
}

export function load(name) {
  if (inMemory.has(name)) return inMemory.get(name);
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}
