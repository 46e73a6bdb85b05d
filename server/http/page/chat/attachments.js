// The images that go with the next message, as data URLs. They are chosen, pasted or dropped.

import { button, byId, element, setText } from "../dom.js";
import { load, save } from "../storage.js";

// Every request carries all the images of the chat, so a large photo is made smaller first.
const MAX_BYTES = 2 ** 20;
const MAX_SIDE = 2048; // pixels
const JPEG_QUALITY = 0.9;
const SENT_AS_THEY_ARE = ["image/jpeg", "image/png", "image/webp", "image/gif"];

const list = byId("attachments");
const problem = byId("attachment-problem");
const attachButton = byId("attach");
const chooser = byId("chooser");

let images = [];
let reading = Promise.resolve(); // files are read one after another, so that they keep their order

export function start(onAttached) {
  const attach = (files) => {
    showProblem("");
    for (const file of files) reading = reading.then(() => add(file));
    onAttached();
  };
  show(load("attachments") ?? []);
  attachButton.onclick = () => chooser.click();
  chooser.onchange = () => {
    attach(chooser.files);
    chooser.value = ""; // or else the same file could not be chosen again
  };
  document.onpaste = (event) => {
    // An office program puts a picture of the copied text beside it.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault(); // the browser would leave the page, and show the file
    attach(event.dataTransfer.files);
  };
}

export function setAllowed(isAllowed) {
  attachButton.hidden = !isAllowed;
}

// Waits for the files that are still being read.
export async function take() {
  await reading;
  const taken = images;
  showProblem("");
  show([]);
  return taken;
}

export function putBack(earlier) {
  show([...earlier, ...images]);
}

export function picture(url, index) {
  return Object.assign(element("img", ""), { src: url, alt: `Image ${index + 1}` });
}

async function add(file) {
  if (attachButton.hidden) return showProblem("This model does not take images.");
  const url = await asDataUrl(file).catch(() => null);
  if (url) show([...images, url]);
  else showProblem(`${file.name} is not an image that this browser can read.`);
}

function show(shown) {
  images = shown;
  save("attachments", images);
  list.replaceChildren(...images.map(thumbnail));
}

function thumbnail(url, index) {
  const remove = button("×", () => show(images.toSpliced(index, 1)));
  remove.ariaLabel = `Remove image ${index + 1}`;
  return element("li", "", picture(url, index), remove);
}

async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file); // upright, whatever its EXIF orientation
  const isFine = file.size <= MAX_BYTES && SENT_AS_THEY_ARE.includes(file.type);
  const blob = isFine ? file : await asSmallJpeg(bitmap);
  bitmap.close();
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(blob);
  });
}

function asSmallJpeg(bitmap) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // behind what is transparent, as on the server
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

function showProblem(text) {
  setText(problem, text);
  problem.hidden = !text;
}
