// The chat: one question box, and a conversation for each of the server's models.

import { Conversation } from "./conversation.js";
import { Draft } from "./draft.js";
import { button, byId, element, notify, submitOnEnter } from "./elements.js";
import { acceptedKinds, chooseFiles } from "./files.js";
import { settings, urlOf } from "./server.js";

const { task, sampling } = settings;
export const notices = byId("chat-notices");
const draft = new Draft(update);
const conversations = settings.base
  ? [
      new Conversation(settings.base, "Base", options, update),
      new Conversation(settings.model, "Tuned", options, update),
    ]
  : [new Conversation(settings.model, null, options, update)];
let pendingSend = null; // Set while a question waits for its attachments to be checked.

export function addFiles(files) {
  notices.replaceChildren();
  draft.attach(files);
}

function options() {
  return {
    system: byId("system").value,
    temperature: byId("temperature").valueAsNumber,
    top_p: byId("top-p").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    response_format: byId("constrain").checked ? undefined : { type: "text" },
  };
}

const isBusy = () => pendingSend !== null || conversations.some((conversation) => conversation.isBusy);

function update() {
  const isEmpty = conversations.every(({ turns }) => turns.length === 0);
  if (isEmpty && byId("panes").contains(document.activeElement)) draft.box.focus();
  byId("welcome").hidden = !isEmpty;
  byId("panes").hidden = isEmpty;
  byId("examples").inert = !draft.isEmpty; // An example must not replace what the visitor has written.
  draft.box.readOnly = pendingSend !== null;
  // Unlike `disabled`, this leaves the keyboard's focus on the button.
  byId("send").ariaDisabled = isBusy();
  byId("stop").ariaDisabled = !isBusy();
}

async function send() {
  if (isBusy() || draft.isEmpty) return;
  const attempt = (pendingSend = Symbol());
  update();
  const isComplete = await draft.checked();
  if (pendingSend !== attempt) return;
  pendingSend = null;
  if (!isComplete || draft.isEmpty) return update();
  notices.replaceChildren();
  await ask(draft.take());
}

/** The tuned model answers first. A question that it refuses goes back into the box, where it can be changed. */
async function ask(question) {
  const [first, ...others] = conversations.map((conversation) => conversation.add(question)).reverse();
  const failure = await first.answer();
  if (failure && !failure.isTemporary && !first.text) {
    for (const turn of [first, ...others]) turn.conversation.remove(turn);
    draft.restore(question);
    notify(notices, failure.message);
  }
  for (const turn of others) if (turn.isOpen) await turn.answer();
}

function stop() {
  pendingSend = null;
  for (const { turns } of conversations) turns.at(-1)?.stop();
  update();
}

function startAgain() {
  stop();
  for (const conversation of conversations) conversation.clear();
  notices.replaceChildren();
  draft.box.focus();
}

function showOptions(isShown) {
  byId("options").hidden = !isShown;
  byId("show-options").ariaExpanded = isShown;
}

async function addExample({ text, image }) {
  const files = [];
  const choose = () => {
    draft.restore({ text, files: [] });
    addFiles(files);
    draft.box.focus();
  };
  const example = button({ hidden: "" }, choose, text);
  byId("examples").append(example);
  if (image) {
    const url = urlOf(`page/static/${image}`);
    files.push(new File([await (await fetch(url)).blob()], image));
    example.prepend(element("img", { src: url, alt: "", draggable: "false" }));
  }
  example.hidden = false;
}

const prompt = task.prompt ?? task.prompt_prefix;
byId("chat-description").textContent = [
  acceptedKinds && `Drop ${acceptedKinds} anywhere on this page.`,
  settings.base && "The base model and the tuned one both answer.",
  acceptedKinds && prompt && `Without a question, the model is asked: ${prompt}`,
]
  .filter(Boolean)
  .join(" ");
byId("panes").append(...conversations.map(({ pane }) => pane));
settings.examples.forEach(addExample);

byId("system").value = byId("system").placeholder = task.system ?? ""; // The task's also holds if the box is empty.
byId("temperature").value = sampling.temperature;
byId("top-p").value = sampling.top_p;
Object.assign(byId("max-tokens"), { value: sampling.max_tokens, max: settings.limits.max_tokens });
byId("constrain-row").hidden = !(task.has_schema || task.choices);
byId("show-options").addEventListener("click", () => showOptions(byId("options").hidden));
byId("options").addEventListener("invalid", () => showOptions(true), { capture: true });

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
submitOnEnter(draft.box);
chooseFiles(byId("attach"), byId("chat-files"), addFiles);
byId("stop").addEventListener("click", stop);
byId("new-conversation").addEventListener("click", startAgain);
