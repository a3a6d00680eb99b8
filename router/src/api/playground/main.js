// The controls: what they make of a request, and what happens when it is sent.

import { Answer, element } from "./answer.js";
import { Attachments, content, picture } from "./pictures.js";
import { curl, generate, info } from "./server.js";

const RETRY_MS = 1000;
const TYPING_MS = 300;
const ALTERNATIVES = 3;
const MODES = {
  chat: { label: "Message", placeholder: "Write a message", keys: "Enter sends · Shift+Enter breaks the line" },
  completion: { label: "Prompt", placeholder: "Once upon a time", keys: "Ctrl+Enter sends" },
};

const byId = (id) => document.getElementById(id);
const [form, prompt, scroller] = ["form", "prompt", "scroller"].map(byId);
const mode = () => form.elements.mode.value;
const key = () => byId("key").value.trim();
const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;

/** The chat so far. */
let messages = [];
/** The request of the last turn of the chat. */
let lastTurn = null;
/** Stops the answer that is coming, if one is. */
let running = null;
/** What the server has said of itself, once it is ready. */
let model = null;
const attachments = new Attachments();
const pictures = () => (mode() === "chat" ? attachments.all : []);

function request() {
  const body = byId("adapter").value ? { model: byId("adapter").value } : {};
  if (mode() === "chat") {
    const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
    body.messages = [...system, ...messages, { role: "user", content: content(pictures(), prompt.value) }];
    if (byId("tint").checked) Object.assign(body, { logprobs: true, top_logprobs: ALTERNATIVES });
  } else {
    body.prompt = prompt.value;
    if (byId("tint").checked) body.logprobs = ALTERNATIVES;
  }
  for (const { name, value, valueAsNumber } of form.querySelectorAll("input[type=number]")) {
    if (value) body[name] = valueAsNumber;
  }
  const stops = byId("stops").value.split("\n").filter(Boolean);
  if (stops.length) body.stop = stops.map((stop) => stop.replaceAll("\\n", "\n"));
  body.stream = true;
  return { path: body.messages ? "v1/chat/completions" : "v1/completions", body, key: key() };
}

async function send() {
  if (running || !(prompt.value.trim() || pictures().length)) return prompt.focus();
  const [asked, text, log, isChat] = [request(), prompt.value, byId(mode()), mode() === "chat"];
  const [question, answer] = [element("p", "question", text), new Answer(isChat ? "" : text)];
  const shown = pictures();
  question.dir = "auto";
  question.prepend(...shown.map(picture));
  log.querySelector(".unanswered")?.remove();
  log.append(...(isChat ? [question] : []), answer.node);
  if (isChat) {
    [prompt.value, lastTurn] = ["", asked];
    attachments.show([]);
  }
  setRunning(new AbortController());
  scroller.scrollTop = scroller.scrollHeight;

  const { signal } = running;
  try {
    for await (const choice of generate(asked, signal)) follow(() => answer.add(choice));
  } catch (error) {
    if (!signal.aborted) follow(() => answer.fail(error.message));
    if (error.status === 401) reveal(byId("key"));
  }
  follow(() => answer.end(signal.aborted));
  setRunning(null);

  // The log may have been cleared meanwhile.
  if (!answer.node.isConnected) return;
  if (answer.tokens) {
    if (isChat) messages.push(asked.body.messages.at(-1), { role: "assistant", content: answer.text });
    return;
  }
  // The turn did not happen, so the message goes back to be sent again.
  question.remove();
  answer.node.classList.add("unanswered");
  if (signal.aborted) answer.node.remove();
  if (!isChat) return;
  prompt.value = [text, prompt.value].filter(Boolean).join("\n");
  attachments.show([...shown, ...attachments.all]);
}

function attach(files) {
  attachments.add(files, (file) => {
    if (!model) return "The server is not ready.";
    if (!model.max_images) return "This server takes no pictures.";
    if (mode() !== "chat") return "Pictures go into a chat.";
    if (file.type && !file.type.startsWith("image/")) return "It is not a picture.";
    if (file.size > model.max_image_bytes) return `It has more than ${model.max_image_bytes} bytes.`;
  });
}

function setRunning(controller) {
  running = controller;
  // A hidden button would lose the focus to nothing.
  if ([byId("send"), byId("stop")].includes(document.activeElement)) prompt.focus();
  [byId("send").hidden, byId("stop").hidden] = [Boolean(running), !running];
}

/** Keeps the end of the log in view through a change, unless the reader has scrolled away from it. */
let isFollowing = false;
function follow(change) {
  // Looking once a frame spares a layout for each token.
  if (!isFollowing) {
    isFollowing = true;
    const top = scroller.scrollTop;
    const wasAtEnd = isAtEnd();
    requestAnimationFrame(() => {
      isFollowing = false;
      if (wasAtEnd && scroller.scrollTop >= top) scroller.scrollTop = scroller.scrollHeight;
    });
  }
  change();
}

function reveal(field) {
  byId("settings").open = true;
  field.focus();
}

function showMode() {
  const { label, placeholder, keys } = MODES[mode()];
  Object.assign(prompt, { ariaLabel: label, placeholder });
  byId("keys").textContent = `${keys} · Esc stops`;
  for (const name in MODES) byId(name).hidden = name !== mode();
  byId("system-field").hidden = byId("pictures").hidden = mode() !== "chat";
  byId("attach").hidden = mode() !== "chat" || !model?.max_images;
}

function clear() {
  if (byId(mode()).querySelector("[aria-busy=true]")) running.abort();
  byId(mode()).replaceChildren(byId(mode()).querySelector(".welcome"));
  if (mode() === "chat") [messages, lastTurn] = [[], null];
  prompt.focus();
}

async function copy() {
  if (!form.reportValidity()) return;
  const asked = request();
  // With no new message, the last turn is what there is to repeat.
  if (mode() === "chat" && lastTurn && !prompt.value && !pictures().length) {
    asked.body.messages = lastTurn.body.messages;
  }
  byId("command").value = curl(asked);
  byId("key-note").hidden = !asked.key;
  byId("dialog").showModal();
  byId("command").select();
  // Only secure origins have `navigator.clipboard`. The older call copies the selection.
  const written = await navigator.clipboard?.writeText(byId("command").value).then(() => true, () => false);
  byId("copied").textContent = written || document.execCommand("copy") ? "Copied" : "Copy this command";
}

/** The page is served while the model loads. */
async function showModel() {
  const tried = key();
  try {
    model = await info(tried);
    byId("model").textContent = `${model.model_id} · ${model.model_device_type} · ${model.model_dtype}`;
    byId("model").className = "ready";
    const limit = form.elements.max_tokens;
    // It would leave a small context no room for the prompt.
    if (limit.value === limit.defaultValue && model.max_total_tokens < 4 * limit.valueAsNumber) limit.value = "";
    if (!model.supports_chat) {
      form.elements.mode.value = "completion";
      form.querySelector("[value=chat]").disabled = true;
      byId("no-chat").hidden = false;
    }
    byId("adapter").replaceChildren(byId("adapter").options[0], ...model.adapters.map((name) => new Option(name, name)));
    byId("adapter-field").hidden = !model.adapters.length;
    showMode();
  } catch (error) {
    byId("model").textContent = error.message;
    // The same key would only be refused again, and fill the server's log.
    if (error.status === 401 && key() === tried) {
      byId("key").addEventListener("input", () => setTimeout(showModel, TYPING_MS), { once: true });
    } else {
      setTimeout(showModel, RETRY_MS);
    }
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
// A browser cannot point at a field that is folded away.
form.addEventListener("invalid", () => (byId("settings").open = true), true);
form.addEventListener("change", showMode);
prompt.addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (mode() === "chat" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  form.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !byId("dialog").open) running?.abort();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", copy);

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  // Or the same file could not be picked again.
  target.value = "";
  prompt.focus();
});
prompt.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside that text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
// The browser would leave the page to show a file that is dropped on it.
for (const name of ["dragover", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attach(event.dataTransfer.files);
  });
}

// A phone's keyboard, the settings and a long message all take room from the log, whose end should stay in view.
let wasLeftAtEnd = true;
scroller.addEventListener("scroll", () => (wasLeftAtEnd = isAtEnd()));
new ResizeObserver(() => {
  if (wasLeftAtEnd) scroller.scrollTop = scroller.scrollHeight;
}).observe(scroller);

// The width at which the style sheet moves the settings.
const narrow = matchMedia("(max-width: 48rem)");
const fold = () => (byId("settings").open = !narrow.matches);
narrow.addEventListener("change", fold);
fold();
showMode();
showModel();
