// Text from the server or the user enters the page through `textContent` alone, never as markup.

import { drawTiers, explain } from "./cache.js";

const byId = (id) => document.getElementById(id);
const list = byId("turns");
const turns = []; // Each is { message, view }.
let running = null; // The AbortController of the reply in progress.

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function headers() {
  const key = byId("key").value.trim();
  return { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
}

async function checked(response) {
  if (response.ok) return response;
  if (response.status === 401) {
    showSettings(true);
    byId("key").focus();
  }
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function showModel() {
  try {
    const response = await checked(await fetch("v1/models", { headers: headers() }));
    const [model] = (await response.json()).data;
    byId("status").textContent = model.id;
    byId("attach").hidden = !model.input_modalities.includes("image");
  } catch (error) {
    byId("status").textContent = error.message;
    if (error.status === 503) setTimeout(showModel, 1000);
  }
}

function showSettings(open) {
  byId("settings").hidden = !open;
  byId("toggle-settings").ariaExpanded = open;
}

let cacheTimer;

async function showCache() {
  const view = byId("cache");
  clearTimeout(cacheTimer);
  if (view.hidden) return;
  cacheTimer = setTimeout(showCache, 2000);
  try {
    const response = await fetch("cache", { headers: headers() });
    const { tiers, error } = await response.json();
    view.replaceChildren(...(tiers ? drawTiers(tiers, element) : [element("p", error.message)]));
  } catch (error) {
    view.replaceChildren(element("p", error.message));
  }
}

// Images, each as a data URL.

function picture(url) {
  return Object.assign(element("img"), { src: url, alt: "Attached image" });
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error) continue; // A folder, for instance.
    const button = Object.assign(element("button"), { title: "Remove", ariaLabel: "Remove image" });
    button.append(picture(reader.result));
    button.onclick = () => button.remove();
    byId("attached").append(button);
  }
  byId("input").focus();
}

function attachFrom(event, transfer) {
  if (byId("attach").hidden || !transfer.files.length) return;
  // Spreadsheets and editors copy a picture of their text along with it.
  if (event.type === "paste" && transfer.types.includes("text/html") && transfer.getData("text")) return;
  event.preventDefault();
  attach([...transfer.files]);
}

// Turns.

function addTurn(message) {
  const view = byId(`${message.role}-turn`).content.firstElementChild.cloneNode(true);
  const turn = { message, view };
  turns.push(turn);
  list.append(view);
  list.scrollTop = list.scrollHeight;
  return turn;
}

function dropFrom(index) {
  running?.abort();
  for (const turn of turns.splice(index)) turn.view.remove();
}

function ask(content, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const said = images.length ? [...parts, { type: "text", text: content }] : content;
  const turn = addTurn({ role: "user", content: said });
  const part = (selector) => turn.view.querySelector(selector);
  const edit = (on) => {
    part(".editor").hidden = !on;
    part(".content").hidden = part("footer").hidden = on;
    part("textarea").value = content;
    part("textarea").focus();
  };
  part(".content").textContent = content;
  part(".images").append(...images.map(picture));
  part(".edit").onclick = () => edit(true);
  part(".cancel").onclick = () => edit(false);
  part(".editor").onsubmit = (event) => {
    event.preventDefault();
    dropFrom(turns.indexOf(turn));
    ask(part("textarea").value, images);
  };
  answer();
}

async function answer() {
  const body = JSON.stringify(request());
  const turn = addTurn({ role: "assistant", content: "", reasoning_content: "" });
  turn.view.querySelector(".regenerate").onclick = () => {
    dropFrom(turns.indexOf(turn));
    answer();
  };
  const controller = new AbortController();
  setRunning(controller);
  try {
    const sent = performance.now();
    const options = { method: "POST", headers: headers(), body, signal: controller.signal };
    await follow(turn, await checked(await fetch("v1/chat/completions", options)), sent);
  } catch (error) {
    if (controller.signal.aborted) turn.view.querySelector(".timing").textContent = "Stopped";
    else showProblem(turn, error.message);
  } finally {
    if (running === controller) setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  document.body.classList.toggle("busy", Boolean(running));
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

function request() {
  const number = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  const [system, thinking] = [byId("system").value, byId("thinking").value];
  const messages = turns.map((turn) => turn.message).filter((m) => m.content || m.reasoning_content);
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    seed: number("seed"),
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

// A reply's stream.

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

async function follow(turn, response, sent) {
  let first;
  for await (const { error, choices, usage, seed, cache } of events(response)) {
    if (error) throw new Error(error.message);
    const following = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
    if (first === undefined) showSources(turn.view, usage);
    first ??= performance.now();
    turn.message.content += choices[0]?.delta.content ?? "";
    turn.message.reasoning_content += choices[0]?.delta.reasoning_content ?? "";
    showReply(turn);
    showTiming(turn.view, usage, first - sent, performance.now() - first, seed);
    if (cache) turn.view.querySelector(".why").textContent = explain(cache);
    if (choices[0]?.finish_reason === "length") showProblem(turn, "Cut off at the token limit.");
    if (following) list.scrollTop = list.scrollHeight;
  }
}

function showReply({ message, view }) {
  view.querySelector("details").hidden = !message.reasoning_content;
  view.querySelector(".reasoning").textContent = message.reasoning_content;
  const pieces = message.content.split(/\n*^```.*\n*/m); // Every other piece is fenced code.
  const nodes = pieces.map((piece, index) => element(index % 2 ? "pre" : "span", piece));
  view.querySelector(".content").replaceChildren(...nodes);
}

function showSources(view, usage) {
  const { cached_tokens: cached, cached_by_tier: tiers } = usage.prompt_tokens_details;
  const bar = view.querySelector(".bar");
  bar.hidden = false;
  for (const [name, count] of Object.entries({ ...tiers, computed: usage.prompt_tokens - cached })) {
    if (name === "remote" && !count) continue; // Most servers have none.
    view.querySelector(".legend").append(element("li", `${name} ${count.toLocaleString()}`, name));
    if (count) bar.appendChild(element("span", "", name)).style.flexGrow = count;
  }
}

function showTiming(view, usage, waited, decoding, seed) {
  const later = usage.completion_tokens - 1;
  const speed = later > 0 && decoding >= 1 ? ` · ${Math.round((later * 1000) / decoding)} tok/s` : "";
  const timing = view.querySelector(".timing");
  timing.textContent = `first token ${Math.round(waited).toLocaleString()} ms${speed}`;
  timing.title = `${usage.completion_tokens} tokens, seed ${seed}`;
}

function showProblem({ view }, text) {
  Object.assign(view.querySelector(".problem"), { textContent: text, hidden: false });
}

// Controls.

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("input").value;
  const images = [...byId("attached").querySelectorAll("img")].map((image) => image.src);
  if (running || !(content.trim() || images.length)) return;
  byId("input").value = "";
  byId("attached").replaceChildren();
  ask(content, images);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = ""; // So that the same file can be chosen again.
};
byId("input").onpaste = (event) => attachFrom(event, event.clipboardData);
document.ondrop = (event) => attachFrom(event, event.dataTransfer);
document.ondragover = (event) => {
  if (!byId("attach").hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
};
byId("input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => dropFrom(0);
byId("toggle-settings").onclick = () => showSettings(byId("settings").hidden);
byId("toggle-cache").onclick = () => {
  byId("toggle-cache").ariaExpanded = byId("cache").hidden;
  byId("cache").hidden = !byId("cache").hidden;
  showCache();
};
byId("settings").onsubmit = (event) => event.preventDefault();
byId("key").onchange = showModel;
showModel();
