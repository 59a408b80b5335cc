// The question that is being written, with its attachments.

import { byId, element, iconButton, notify } from "./elements.js";
import { readFile } from "./files.js";

export class Draft {
  box = byId("question");
  #attachments = new Set();
  #checks = Promise.resolve();
  #refusals = 0;

  constructor(onChange) {
    this.onChange = onChange;
    this.box.addEventListener("input", onChange);
  }

  get isEmpty() {
    return !this.box.value.trim() && this.#attachments.size === 0;
  }

  /** Each file is checked alone, so one that is refused takes no other with it. */
  attach(files) {
    for (const { source, attachment } of files.map((source) => ({ source, attachment: this.#add(source.name) }))) {
      const { signal } = attachment.removal;
      this.#checks = this.#checks.then(async () => {
        try {
          this.#show(attachment, await readFile(source, signal));
        } catch (error) {
          if (signal.aborted) return;
          this.#refusals += 1;
          this.#remove(attachment);
          notify(byId("chat-notices"), `${source.name} was not attached. ${error.message}`);
        }
      });
    }
  }

  /** Wait until every attachment is checked, and say whether all that were waited for passed. */
  async checked() {
    const refusals = this.#refusals;
    for (let checks; checks !== this.#checks;) await (checks = this.#checks);
    return refusals === this.#refusals;
  }

  /** Empty the draft, and return its question. */
  take() {
    const question = { text: this.box.value, files: [...this.#attachments].map(({ file }) => file) };
    this.box.value = "";
    this.#attachments.forEach((attachment) => this.#remove(attachment));
    this.onChange();
    return question;
  }

  /** Put a question back, and keep what has been written since. */
  restore({ text, files }) {
    this.box.value = [text, this.box.value].filter(Boolean).join("\n");
    for (const file of files) this.#show(this.#add(file.name), file);
    this.onChange();
  }

  #add(name) {
    const attachment = { removal: new AbortController() };
    const remove = iconButton("close", `Remove ${name}`, () => {
      this.#remove(attachment);
      this.box.focus();
    });
    attachment.item = element("li", { "aria-busy": "true" }, element("span", {}, name), remove);
    byId("attachments").append(attachment.item);
    this.#attachments.add(attachment);
    this.onChange();
    return attachment;
  }

  #show(attachment, file) {
    attachment.file = file;
    attachment.item.removeAttribute("aria-busy");
    if (file.pages.length > 0) attachment.item.prepend(element("img", { src: file.pages[0], alt: "" }));
  }

  #remove(attachment) {
    attachment.removal.abort();
    attachment.item.remove();
    this.#attachments.delete(attachment);
    this.onChange();
  }
}
