// A visitor's files: receiving them, having each checked, and showing them.

import { button, byId, element, listOf } from "./elements.js";
import { checkSize, Failure, inspect, settings } from "./server.js";

const PLURALS = { image: ["PDFs", "images"], video: ["videos"], audio: ["audio"] };
export const acceptedKinds = listOf(
  settings.modalities.flatMap((modality) => PLURALS[modality]),
  "disjunction",
);

/** `part` goes into a message. It holds the content, so the file may change or vanish after this. */
export async function readFile(file, signal) {
  checkSize(file);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Failure("It cannot be opened. If it is a folder, choose the files in it.");
  });
  // Some browsers play a clip only if it has its type. Any other type could be that of a web page.
  const content = new Blob([bytes], { type: /^(audio|video)\/[\w.-]+$/.test(file.type) ? file.type : "" });
  const { kind, pages } = await inspect(content, signal);
  const url = await new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(content);
  });
  return { name: file.name, kind, pages, content, part: partOf(kind, url) };
}

function partOf(kind, url) {
  if (kind === "document") return { type: "file", file: { file_data: url } };
  if (kind === "audio") return { type: "input_audio", input_audio: { data: url } };
  return { type: `${kind}_url`, [`${kind}_url`]: { url } };
}

/** The content of a user's message. */
export function contentOf(text, files) {
  return [...files.map((file) => file.part), ...(text.trim() ? [{ type: "text", text }] : [])];
}

/** An element for each page of a file that `readFile` has returned, or a player. */
export function previewsOf(file) {
  if (file.pages.length === 0) {
    file.playerUrl ??= URL.createObjectURL(file.content);
    return [element(file.kind, { src: file.playerUrl, controls: "", "aria-label": file.name })];
  }
  return file.pages.map((src, index) => {
    const alt = file.pages.length > 1 ? `${file.name}, page ${index + 1}` : file.name;
    const image = element("img", { src, alt, draggable: "false" });
    return button({ class: "page", title: "Enlarge" }, () => enlarge(src, alt), image);
  });
}

function enlarge(src, alt) {
  Object.assign(byId("viewer").querySelector("img"), { src, alt });
  byId("viewer").showModal();
}

/** Pass the files that are chosen after a click on `opener` to `onFiles`. */
export function chooseFiles(opener, input, onFiles) {
  opener.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    onFiles([...input.files]);
    input.value = ""; // Otherwise the same file could not be chosen twice.
  });
}

/** Take the files that are dropped or pasted anywhere on the page. By itself, a browser leaves the page for them. */
export function receiveFiles(onFiles, onOtherDrop) {
  const hasFiles = (transfer) => transfer.types.includes("Files");
  const isTextForInput = (event) => !hasFiles(event.dataTransfer) && event.target.matches?.("textarea");
  document.addEventListener("dragover", (event) => {
    if (!isTextForInput(event)) event.preventDefault();
    document.body.classList.toggle("dragging", hasFiles(event.dataTransfer));
  });
  document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  document.addEventListener("drop", (event) => {
    document.body.classList.remove("dragging");
    if (isTextForInput(event)) return;
    event.preventDefault();
    if (event.dataTransfer.files.length > 0) onFiles([...event.dataTransfer.files]);
    else onOtherDrop();
  });
  document.addEventListener("paste", (event) => {
    // Office programs copy a picture of the selection along with its text.
    if (!hasFiles(event.clipboardData) || event.clipboardData.getData("text/plain")) return;
    event.preventDefault();
    onFiles([...event.clipboardData.files]);
  });
}
