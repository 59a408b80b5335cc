// One model's conversation, which lives only here. Each request to the server carries all of it.

import { button, element, followEnd, iconButton } from "./elements.js";
import { contentOf, previewsOf } from "./files.js";
import { complete, settings } from "./server.js";

export class Conversation {
  turns = [];
  #content = element("div");

  /** `label` is the pane's heading, if there are several. `options` returns a request's system prompt and sampling. */
  constructor(model, label, options, onChange) {
    Object.assign(this, { model, options, onChange });
    this.log = element("div", { role: "log", "aria-label": label ?? "Conversation", tabindex: "0" }, this.#content);
    followEnd(this.log, this.#content);
    this.pane = element("section", { class: "pane" }, this.log);
    if (label) {
      const trash = iconButton("trash", `Clear the ${label.toLowerCase()} conversation`, () => this.clear());
      this.pane.prepend(element("div", { class: "heading" }, element("h2", {}, label), trash));
    }
  }

  get isBusy() {
    return this.turns.at(-1)?.isOpen ?? false;
  }

  /** Show a question. Its turn waits for `answer`. */
  add(question) {
    this.turns.at(-1)?.retryButton.remove();
    const turn = new Turn(this, question);
    this.turns.push(turn);
    this.#content.append(turn.element);
    this.onChange();
    this.log.scrollTop = this.log.scrollHeight;
    return turn;
  }

  remove(turn) {
    turn.stop();
    turn.element.remove();
    this.turns = this.turns.filter((other) => other !== turn);
    this.onChange();
  }

  clear() {
    this.turns.forEach((turn) => this.remove(turn));
  }

  /** A question without a reply joins the next one, since an empty reply would teach the model to give more of them. */
  messages() {
    const messages = [];
    let content = [];
    for (const { question, text } of this.turns) {
      if (content.at(-1)?.type === "text") content.push({ type: "text", text: "\n" });
      content.push(...contentOf(question.text, question.files));
      if (!text) continue;
      messages.push({ role: "user", content }, { role: "assistant", content: text });
      content = [];
    }
    return [...messages, { role: "user", content }];
  }
}

class Turn {
  #text = document.createTextNode("");
  #status = element("p", { class: "status" });
  #reply = element("article", { class: "reply", "aria-label": "Reply" });
  #request;
  #options;

  constructor(conversation, question) {
    Object.assign(this, { conversation, question });
    this.retryButton = button({}, () => this.#retry(), "Try again");
    this.#reply.append(element("p", { class: "text", dir: "auto" }, this.#text), this.#status);
    const message = element(
      "article",
      { class: "question", "aria-label": "Your message" },
      element("div", { class: "media" }, ...question.files.flatMap(previewsOf)),
      element("p", { class: "text", dir: "auto" }, question.text),
    );
    this.element = element("div", { class: "turn" }, message, this.#reply);
    this.#open();
  }

  get text() {
    return this.#text.data;
  }

  /** Get the reply, unless the turn has been stopped. Returns the `Failure`, if there was one. */
  async answer() {
    const { conversation } = this;
    const { signal } = this.#request;
    const { system, ...sampling } = this.#options;
    const messages = [...(system.trim() ? [{ role: "system", content: system }] : []), ...conversation.messages()];
    const onText = (piece) => {
      this.#text.appendData(piece);
      this.#setStatus(this.text ? "" : "Reading");
    };
    const onOffline = () => this.#setStatus("Waiting for the connection");
    try {
      const request = { model: conversation.model, messages, ...sampling };
      const { finish_reason, usage } = await complete(request, { signal, onText, onOffline, isConversation: true });
      if (finish_reason === "length") this.#close(whyCutOff(usage?.completion_tokens, sampling.max_tokens));
      else this.#close(this.text ? "" : "The reply is empty.");
    } catch (error) {
      if (signal.aborted) return;
      this.#close(error.message);
      this.#status.classList.add("failed");
      if (error.isTemporary) this.#reply.append(this.retryButton);
      return error;
    }
  }

  stop() {
    if (!this.isOpen) return;
    this.#request.abort();
    this.#close("Stopped");
  }

  #retry() {
    this.retryButton.remove();
    this.conversation.log.focus();
    this.#text.data = "";
    this.#status.classList.remove("failed");
    this.#open();
    this.conversation.onChange();
    this.answer();
  }

  #open() {
    this.isOpen = true;
    this.#request = new AbortController();
    this.#options = this.conversation.options(); // They are read now, so that base and tuned are asked alike.
    this.#reply.setAttribute("aria-busy", "true"); // A screen reader then reads the reply once, when it is whole.
    this.#setStatus("Waiting");
  }

  #close(status) {
    this.isOpen = false;
    this.#reply.removeAttribute("aria-busy");
    this.#setStatus(status);
    this.conversation.onChange();
  }

  #setStatus(status) {
    this.#status.textContent = status;
  }
}

function whyCutOff(tokens, wanted) {
  if (tokens < wanted) return "Cut off, because the conversation is as long as the model can read. Start a new one.";
  const advice = wanted < settings.limits.max_tokens ? "Set a longer reply under Options." : "Ask the model to go on.";
  return `Cut off at the length limit. ${advice}`;
}
