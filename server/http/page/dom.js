// Finding, making and filling elements.

export function byId(id) {
  return document.getElementById(id);
}

// A string among the children becomes a text node, never markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function button(label, onClick) {
  const made = element("button", "", label);
  made.type = "button";
  made.onclick = onClick;
  return made;
}

// Writing the same text again would drop the reader's selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
