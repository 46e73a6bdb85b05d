// Shows a model's Markdown. marked turns it into HTML, and DOMPurify lets only harmless elements through.

import { element } from "../dom.js";
import DOMPurify from "../vendor/dompurify/purify.es.mjs";
import { Marked } from "../vendor/marked/marked.esm.js";
import { addCopyButton } from "./copy.js";

const marked = new Marked({
  breaks: true,
  // With these two rules finding nothing, HTML that a model writes stays text.
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    // The page loads nothing from elsewhere, so an image becomes a link to it.
    image(token) {
      return this.link(token);
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const HARMLESS = {
  ALLOWED_TAGS: [
    ...["h1", "h2", "h3", "h4", "h5", "h6"],
    ...["p", "hr", "blockquote", "pre", "ul", "ol", "li"],
    ...["table", "thead", "tbody", "tr", "th", "td"],
    ...["a", "br", "code", "del", "em", "strong"],
  ],
  ALLOWED_ATTR: ["href", "title", "start", "align"],
  RETURN_DOM_FRAGMENT: true,
};

// A text that grows. Only the blocks that change are drawn again, so the others can be selected and copied meanwhile.
export class MarkdownView {
  #container;
  #shown = []; // the HTML of each block

  constructor(container) {
    this.#container = container;
  }

  show(text) {
    try {
      this.#showBlocks(htmlBlocks(text));
    } catch {
      // A model that is stuck on ">" or "- " nests deeper than the parser's stack allows.
      this.#container.replaceChildren(element("div", "plain", text));
      this.#shown = [];
    }
  }

  #showBlocks(wanted) {
    let unchanged = 0;
    while (unchanged < wanted.length && wanted[unchanged] === this.#shown[unchanged]) unchanged++;
    while (this.#container.children.length > unchanged) this.#container.lastChild.remove();
    this.#container.append(...wanted.slice(unchanged).map(drawBlock));
    this.#shown = wanted;
  }
}

function htmlBlocks(text) {
  const blocks = marked.lexer(text).map((token) => marked.parser([token]));
  return blocks.filter(Boolean); // blank lines come out as empty blocks
}

function drawBlock(html) {
  const block = element("div", "block", DOMPurify.sanitize(html, HARMLESS));
  block.dir = "auto";
  for (const code of block.querySelectorAll("code")) code.dir = "ltr";
  for (const pre of block.querySelectorAll("pre")) addCopyButton(pre);
  for (const link of block.querySelectorAll("a")) {
    link.target = "_blank";
    link.rel = "noopener noreferrer";
  }
  return block;
}
