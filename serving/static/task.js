// The task's view: each file is asked about as `polyvlm predict` would ask, and its answer stands beside its pages.

import { answerOf, markForReview } from "./answer.js";
import { button, byId, element, iconButton, listOf, submitOnEnter } from "./elements.js";
import { acceptedKinds, chooseFiles, contentOf, previewsOf, readFile } from "./files.js";
import { complete, settings } from "./server.js";

const MOST_NAMED = 12; // Of the fields or classes, in the description.

const { task } = settings;
export const notices = byId("task-notices");
let queue = Promise.resolve(); // A visitor takes one place in the server's queue, however many files they drop.

export function addFiles(files) {
  addResults(files.map((file) => new Result(byId("task-question").value, file)));
}

function addResults(results) {
  notices.replaceChildren();
  byId("results").prepend(...results.map(({ card }) => card));
  byId("task").scrollTop = 0;
}

class Result {
  #removal = new AbortController();
  #pages = element("div", { class: "pages" });
  #answer = element("div", { class: "answer", "aria-live": "polite" });
  #file;

  /** `source` is a `File`, or undefined for a text alone. */
  constructor(text, source) {
    Object.assign(this, { text, source });
    const name = source?.name ?? "Text";
    const remove = iconButton("trash", `Remove ${name}`, () => {
      this.#removal.abort();
      this.card.remove();
      byId("task-choose").focus();
      updateReview();
    });
    if (text.trim()) this.#pages.append(element("p", { class: "text", dir: "auto" }, text));
    const heading = element("div", { class: "heading" }, element("h2", {}, name), remove);
    this.card = element("article", { class: "result", "aria-label": name }, heading, this.#answer, this.#pages);
    this.#enqueue();
  }

  #enqueue() {
    this.#answer.ariaBusy = true;
    this.#setStatus("Waiting");
    queue = queue.then(async () => {
      try {
        await this.#read();
      } catch (error) {
        this.#answer.replaceChildren(element("p", { class: "status failed" }, error.message));
        if (error.isTemporary) this.#answer.append(button({}, () => this.#enqueue(), "Try again"));
      }
      this.#answer.ariaBusy = false;
      updateReview();
    });
  }

  async #read() {
    const { signal } = this.#removal;
    this.#setStatus("Reading");
    if (this.source && !this.#file) {
      this.#file = await readFile(this.source, signal);
      this.#pages.append(...previewsOf(this.#file));
    }
    const messages = [{ role: "user", content: contentOf(this.text, this.#file ? [this.#file] : []) }];
    let reply = "";
    const onText = (piece) => {
      reply += piece;
      this.#setStatus("Reading");
    };
    const onOffline = () => this.#setStatus("Waiting for the connection");
    const choice = await complete({ model: settings.model, messages, temperature: 0 }, { signal, onText, onOffline });
    this.#answer.replaceChildren(...answerOf(reply, choice));
  }

  #setStatus(status) {
    if (this.#answer.textContent !== status) this.#answer.replaceChildren(element("p", { class: "status" }, status));
  }
}

function updateReview() {
  byId("review").hidden = !markForReview(byId("results"), byId("review-below").valueAsNumber / 100);
}

function describe() {
  const named = (names, type) => {
    const others = names.length - MOST_NAMED;
    return listOf(others > 1 ? [...names.slice(0, MOST_NAMED), `${others} others`] : names, type);
  };
  if (task.fields) return `The model reads ${named(task.fields, "conjunction")} from each file.`;
  if (task.choices) return `The model sorts each file into ${named(task.choices, "disjunction")}.`;
  return task.prompt ? `The model is asked about each file: ${task.prompt}` : "The model answers in the task's format.";
}

byId("task-title").textContent = acceptedKinds ? `Drop ${acceptedKinds} here` : "Enter a text";
// Without a prompt, each example had a question or a text of its own in training.
const needsText = !acceptedKinds || !(task.prompt || task.fields);
const order = needsText && acceptedKinds ? " If a file needs a question, write that first." : "";
byId("task-description").textContent = describe() + order;
byId("task-question-row").hidden = !needsText;
byId("task-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const box = byId("task-question");
  if (box.value.trim()) addResults([new Result(box.value)]);
  box.value = "";
});
submitOnEnter(byId("task-question"));
chooseFiles(byId("task-choose"), byId("task-files"), addFiles);
byId("review-below").addEventListener("input", updateReview);
