// The page's entry point, which chooses between the task's view and the chat.

import * as chat from "./chat.js";
import { byId, notify } from "./elements.js";
import { receiveFiles } from "./files.js";
import { settings } from "./server.js";
import * as task from "./task.js";

const views = { task, chat };
const { prompt, choices, has_schema } = settings.task;
const hasTask = Boolean(prompt || choices || has_schema);
let current;

function show(name) {
  current = name;
  for (const other of Object.keys(views)) {
    byId(other).hidden = other !== name;
    byId(`${other}-tab`).ariaSelected = other === name;
  }
  byId("new-conversation").hidden = name !== "chat";
}

if (hasTask) {
  for (const name of Object.keys(views)) {
    byId(name).role = "tabpanel";
    byId(`${name}-tab`).addEventListener("click", () => show(name));
  }
  byId("tabs").addEventListener("keydown", ({ key }) => {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    show(current === "task" ? "chat" : "task");
    byId(`${current}-tab`).focus();
  });
}
receiveFiles(
  (files) => views[current].addFiles(files),
  () =>
    notify(views[current].notices, "That was not a file, and this page opens no links. Save it, and drop the file."),
);
document.title = `${settings.model} - polyvlm`;
byId("model-name").textContent = byId("model-name").title = settings.model;
byId("tabs").hidden = !hasTask;
byId("loading").remove();
show(hasTask ? "task" : "chat");
