// A task's answer as a table: the fields or the classes, each with its confidence.

import { element } from "./elements.js";
import { settings } from "./server.js";

const MOST_CLASSES = 10;

/** The elements for a `reply`. `choice` is from the stream's last chunk. */
export function answerOf(reply, { finish_reason, confidence, field_confidence, probabilities }) {
  if (finish_reason === "length") {
    const status = element(
      "p",
      { class: "status failed" },
      "The reply was cut off at the length limit. Try fewer pages.",
    );
    return [element("p", { class: "text", dir: "auto" }, reply), status];
  }
  if (probabilities) return classesOf(reply, probabilities);
  const hasFields = Object.keys(field_confidence ?? {}).length > 0;
  if (hasFields) return [table(["Field", "Value", "Confidence"], fieldRows(reply, field_confidence))];
  return [table(["Reply", "Confidence"], [row([valueCell(reply)], confidence, true)])];
}

function fieldRows(reply, confidences) {
  // Numbers keep their spelling, such as 9.70 or 20 digits, in the browsers that have `rawJSON`.
  const keepSpelling = (key, value, context) =>
    typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
  const values = JSON.parse(reply, keepSpelling);
  return (settings.task.fields ?? Object.keys(confidences)).map((name) => {
    const value = values[name] ?? "";
    const cell = valueCell(typeof value === "string" ? value : JSON.stringify(value, null, 1));
    return row([element("th", { scope: "row" }, name), cell], confidences[name], true);
  });
}

function classesOf(reply, probabilities) {
  const ranked = Object.entries(probabilities).sort(([, a], [, b]) => b - a);
  const rows = ranked
    .filter(([name], rank) => rank < MOST_CLASSES || name === reply)
    .map(([name, probability]) =>
      row([element("th", { scope: "row", dir: "auto" }, name)], probability, name === reply),
    );
  const others = ranked.length - rows.length;
  return [
    element("p", { class: "verdict text", dir: "auto" }, reply),
    table(["Class", "Probability"], rows),
    ...(others > 0 ? [element("p", { class: "status" }, `Less likely classes not shown: ${others}`)] : []),
  ];
}

function valueCell(text) {
  return text ? element("td", { class: "text", dir: "auto" }, text) : element("td", { class: "absent" }, "Not found");
}

/** Only a row that `isAnswer` can need review. The percentage is rounded down, so that it agrees with that mark. */
function row(cells, confidence, isAnswer) {
  const bar = element("meter", { value: confidence, "aria-hidden": "true" });
  const percent = element("span", {}, `${Math.floor(confidence * 100)}%`);
  const mark = element("span", { class: "mark" }, "Review");
  const last = element("td", { class: "confidence" }, element("div", {}, bar, percent, mark));
  return element("tr", isAnswer ? { "data-confidence": confidence } : {}, ...cells, last);
}

function table(titles, rows) {
  const head = element("tr", {}, ...titles.map((title) => element("th", { scope: "col" }, title)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows));
}

/** Mark the answers in `container` whose confidence is below `threshold`, and say whether it has any answer. */
export function markForReview(container, threshold) {
  const rows = container.querySelectorAll("[data-confidence]");
  for (const answer of rows) answer.classList.toggle("doubtful", Number(answer.dataset.confidence) < threshold);
  return rows.length > 0;
}
