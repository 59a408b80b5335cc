// The calls to the server, and its errors in words for a visitor.

const RECONNECT_SECONDS = 20;
const CONNECTION_LOST = "The connection to the server was lost.";

/** `isTemporary` says that the same request may succeed later. */
export class Failure extends Error {
  constructor(message, isTemporary = false) {
    super(message);
    this.isTemporary = isTemporary;
  }
}

// The address is built by hand because `fetch` refuses one that inherits a password from the page's.
export const urlOf = (path) => new URL(path, location.origin + location.pathname);

export const settings = await (await fetch(urlOf("page/settings"))).json();

const { limits } = settings;
const amount = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 6 });
const mebibytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumSignificantDigits: 3 })} MiB`;
const minutes = (seconds) => (seconds < 120 ? `${amount(seconds)} seconds` : `${amount(seconds / 60)} minutes`);
const mostItems = amount(limits.media_per_prompt);
const mostFileBytes = (limits.request_bytes * 3) / 4; // A request holds its files in base64.

// The server's own messages advise a programmer. These take their place, by the error's code.
const SHORTEN_FILE = "Use fewer pages or a shorter clip.";
const FILE_ADVICE = {
  request_too_large: `It is larger than ${mebibytes(mostFileBytes)}. Use a smaller copy.`,
  file_bytes: "It is too large. Use a smaller copy.",
  pixels: `It has more than ${amount(limits.pixels)} pixels. Use a smaller copy.`,
  document_pages: `It has more than ${amount(limits.document_pages)} pages. Split it into shorter documents.`,
  media_per_prompt: `It has more than ${mostItems} pages. Split it into shorter documents.`,
  audio_seconds: `Its audio is longer than ${minutes(limits.audio_seconds)}. Cut it into parts.`,
  video_seconds: `It is longer than ${minutes(limits.video_seconds)}. Cut it into parts.`,
  decoded_bytes: `It is too large once it is opened. ${SHORTEN_FILE}`,
  context_length_exceeded: `It is more than the model can read at once. ${SHORTEN_FILE}`,
};
const SHORTEN_CONVERSATION = "Send less text or fewer files, or start a new conversation.";
const CONVERSATION_ADVICE = {
  ...FILE_ADVICE,
  request_too_large: `A conversation can hold ${mebibytes(mostFileBytes)} of files and text. ${SHORTEN_CONVERSATION}`,
  media_per_prompt: `A conversation can hold ${mostItems} pages, images and clips. ${SHORTEN_CONVERSATION}`,
  decoded_bytes: `The conversation's files are too large together. ${SHORTEN_CONVERSATION}`,
  context_length_exceeded: `The conversation is longer than the model can read. ${SHORTEN_CONVERSATION}`,
};

/** `error` is in OpenAI's format, and is missing where a proxy has answered. */
function failureOf(status, error, advice) {
  const code = status === 413 ? "request_too_large" : error?.code;
  if (code in advice) return new Failure(advice[code]);
  if (status === 401)
    return new Failure("The server no longer accepts your key. Open the page again in a new tab.", true);
  if (status === 429) return new Failure("The server is busy with other requests. Try again in a moment.", true);
  const message = error?.message ?? `the server answered with the status ${status}.`;
  return new Failure(message[0].toUpperCase() + message.slice(1), status >= 500 || status === 408);
}

/** The server keeps nothing between requests, so one that got no answer can be sent again. */
async function post(path, body, advice, signal, onOffline) {
  let deadline, response;
  while (!response) {
    try {
      response = await fetch(urlOf(path), { method: "POST", body, signal });
    } catch {
      signal.throwIfAborted();
      deadline ??= Date.now() + RECONNECT_SECONDS * 1000;
      if (Date.now() > deadline) throw new Failure(CONNECTION_LOST, true);
      onOffline?.();
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  }
  if (response.ok) return response;
  throw failureOf(response.status, (await response.json().catch(() => ({}))).error, advice);
}

/** Refuse a file by its size, before it is read. */
export function checkSize(file) {
  if (file.size > mostFileBytes) throw new Failure(FILE_ADVICE.request_too_large);
}

/** Have the server read a file as the model would. The result has its `kind`, and its `pages` as data URLs. */
export async function inspect(content, signal) {
  const response = await post("page/inspect", content, FILE_ADVICE, signal);
  return response.json().catch(() => Promise.reject(new Failure(CONNECTION_LOST, true)));
}

/** Stream a reply to `onText`, and return the choice of the chunk that ends it, with the `usage`. */
export async function complete(request, { signal, onText, onOffline, isConversation }) {
  const advice = isConversation ? CONVERSATION_ADVICE : FILE_ADVICE;
  const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
  const body = new Blob([JSON.stringify(streamed)], { type: "application/json" });
  // A server that refuses a large body may close the connection before the browser has read why.
  if (body.size > limits.request_bytes) throw new Failure(advice.request_too_large);
  const response = await post("v1/chat/completions", body, advice, signal, onOffline);
  let last;
  for await (const { error, choices: [choice] = [], usage } of eventsOf(response)) {
    signal.throwIfAborted();
    if (error) throw failureOf(error.type === "server_error" ? 500 : 400, error, advice);
    if (choice) onText(choice.delta.content ?? "");
    if (choice?.finish_reason || usage) last = { ...last, ...choice, usage };
  }
  signal.throwIfAborted();
  if (!last) throw new Failure(CONNECTION_LOST, true);
  return last;
}

/** The server-sent events of `response`, up to its end or until the connection breaks. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
