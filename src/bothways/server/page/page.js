// All text reaches the page as text nodes, and never as HTML.

const LEGEND_STEPS = 4;
const STORED_TEXT = "bothways.text";
const COLUMNS = ["#", "word", "left", "both", "entropy", "rank"];
const MEANINGS = `“left” is how surprising a word is after the words before it, and “both” given those after it too.
  They are in bits, and each bit halves the probability. “entropy” is how unsure the model was at that place,
  and “rank” is where the word stood among its guesses.`;
const GAP = /(\\*)(_{3,}(?:\{(?:\\.|[^\\{}]|\{[^{}]*\})*\})?)/g;
const FRAME_MILLISECONDS = 90; // a small model unmasks faster than the eye can follow
const CONTEXT = 120; // characters shown on each side of a fill

const $ = (selector) => document.querySelector(selector);
const box = $("#text");
let key = "";
let running = null;
let lookup = null; // of a word's alternatives, which goes on beside any other work
let chosenWord = null;
let isMasked = false;
let resultFor = null; // the text that the result on the page was made from

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") made.addEventListener("click", value);
    else if (name.startsWith("--")) made.style.setProperty(name, value);
    else made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

// The server counts in code points, and JavaScript in UTF-16.
const slice = (text, start, end) => [...text].slice(start, end).join("");

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal })
    .catch((error) => {
      throw signal?.aborted ? error : new Error("The server does not answer; start it again with bothways serve.");
    });
  $("#key").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

const ask = async (...request) => (await call(...request)).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const whole = (rest + part.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) yield JSON.parse(event.slice("data: ".length));
  }
}

// One piece of work at a time. Starting another drops its request, which stops the model too.
async function work(label, action) {
  running?.abort();
  const own = (running = new AbortController());
  const show = (message, isWaiting) => {
    $("#status").textContent = message;
    $("#status").classList.toggle("waiting", isWaiting);
    $("#stop").hidden = !isWaiting;
  };
  $("#error").textContent = "";
  show(label, true);
  let outcome = "Stopped.";
  try {
    outcome = await action(own.signal);
  } catch (error) {
    if (!own.signal.aborted) [outcome, $("#error").textContent] = ["", error.message];
  }
  if (running === own) show(outcome, false);
}

function choice(probability, label, text) {
  const share = probability < 0.0005 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  const parts = [element("span", { class: "share" }, share), element("span", { class: "text" }, ...label)];
  return element("li", {}, element("button", { "--share": `${100 * probability}%`, onclick: () => accept(text) }, ...parts));
}

function fillList(fills) {
  const items = fills.map((fill) => {
    const length = [...fill.text].length;
    let at = Math.max(0, fill.offsets[0][0] - CONTEXT);
    const pieces = [at ? "…" : ""];
    for (const [start, end] of fill.offsets) {
      pieces.push(slice(fill.text, at, start), element("mark", {}, slice(fill.text, start, end)));
      at = end;
    }
    pieces.push(slice(fill.text, at, at + CONTEXT), at + CONTEXT < length ? "…" : "");
    return choice(fill.probability, pieces, fill.text);
  });
  return element("ol", { class: "fills" }, ...items);
}

// Setting the value would empty the browser's undo history, and only this command adds to it.
function replaceText(text) {
  box.focus();
  box.select();
  if (!document.execCommand("insertText", false, text)) box.value = text;
  textChanged();
}

function textChanged() {
  $("#hint").textContent = hintFor(box.value);
  $("#gaps").textContent = gapsIn(box.value);
  // Accepting it would throw away what has been typed since.
  if (resultFor !== null && box.value !== resultFor) {
    work("", async () => (clear(), "The text has changed, so its result is withdrawn."));
  }
  try {
    localStorage.setItem(STORED_TEXT, box.value);
  } catch {
    // Storage is full or forbidden, so the text lasts only as long as the page.
  }
}

function gapsIn(text) {
  const marks = [...text.matchAll(GAP)];
  const gaps = marks.filter(([, slashes]) => slashes.length % 2 === 0).map(([, , gap]) => gap);
  const notes = [`${gaps.length} gap${gaps.length === 1 ? "" : "s"}: ${gaps.slice(0, 8).join("  ") || "none"}.`];
  if (gaps.length < marks.length) notes.push("After one backslash, ___ is plain text; write \\\\___ for a backslash and a gap.");
  return marks.length ? notes.join(" ") : "";
}

function hintFor(text) {
  const open = text.match(/___\{[^}\n]*$/m);
  if (open) return `Close the gap with }, as in ${open[0].match(/^___\{\d+(?:,\d+)?(?: (?:word|char|letter|digit|token|line)s?\b)?/)?.[0] ?? "___{2"}}.`;
  const isShort = /(?<![\w_])__(?![\w_])/.test(text) && !text.includes("___");
  return isShort ? "A gap is three underscores: ___" : "";
}

function accept(text) {
  resultFor = null;
  replaceText(text);
  work("", async () => (clear(), "Accepted. Ctrl+Z brings your text back."));
}

function clear() {
  resultFor = null;
  $("#result").replaceChildren();
  closeAlternatives();
}

// The scale grows with the text's most surprising word, so that no two values look alike for lack of room.
function hottest(scored) {
  const most = Math.max(16, ...scored.words.map((word) => Math.max(word.left ?? 0, word.both ?? 0)));
  return Math.ceil(most / (2 * LEGEND_STEPS)) * 2 * LEGEND_STEPS;
}

function legend(scale) {
  const steps = Array.from({ length: LEGEND_STEPS + 1 }, (_, step) =>
    element("i", { "--heat": step / LEGEND_STEPS }, String((scale * step) / LEGEND_STEPS)));
  const [low, high] = ["expected", "surprising, in bits"].map((words) => element("span", {}, words));
  return element("p", { class: "legend row" }, low, ...steps, high);
}

function heatMap(scored, side, title, scale) {
  const pieces = [];
  let at = 0;
  for (const word of scored.words) {
    const bits = word[side] === null ? "no score" : `${word[side].toFixed(1)} bits`;
    const button = element("button", {
      "--heat": Math.min(1, word[side] / scale),
      "data-bits": word[side]?.toFixed(1) ?? "–",
      title: bits,
      "aria-label": `${word.word}, ${bits}`,
      onclick: () => alternatives(scored, word, side, button),
    }, word.word);
    pieces.push(slice(scored.text, at, word.start), button);
    at = word.end;
  }
  return [element("h2", {}, title), element("p", { class: "words text", id: side }, ...pieces, slice(scored.text, at))];
}

// Its `show` takes new figures, and keeps the order and the focus.
function numberTable() {
  let [rows, order] = [[], () => 0];
  const shown = (value, column) => value?.toFixed?.(["#", "rank"].includes(COLUMNS[column]) ? 0 : 2) ?? value ?? "";
  const body = element("tbody", {});
  const draw = () => body.replaceChildren(...rows.sort(order).map((row) =>
    element("tr", {}, ...row.map((value, column) => element("td", {}, shown(value, column))))));
  const headings = COLUMNS.map((name, column) => element("th", {}, element("button", { onclick: () => sort(column) }, name)));

  function sort(column) {
    const sign = headings[column].ariaSort === "ascending" ? -1 : 1;
    headings.forEach((heading, at) => (heading.ariaSort = at !== column ? null : sign > 0 ? "ascending" : "descending"));
    order = ({ [column]: a }, { [column]: b }) => sign * (typeof a === "string" ? a.localeCompare(b) : a - b);
    draw();
  }

  function show(words) {
    rows = words.map((word, index) => COLUMNS.map((name) => (name === "#" ? index + 1 : word[name])));
    draw();
  }

  const table = element("table", { id: "numbers" }, element("thead", {}, element("tr", {}, ...headings)), body);
  const save = element("button", { id: "download", onclick: () => download([COLUMNS, ...rows]) }, "Download CSV");
  const meanings = element("p", { class: "quiet" }, MEANINGS);
  return { view: element("div", { id: "table" }, element("h2", {}, "The numbers"), meanings, table, save), show };
}

// Each edit is a switch, and all are on at first.
function editList({ input, edits }) {
  const characters = [...input];
  const stretches = [0, ...edits.map((edit) => edit.end)].map((start, at) => characters.slice(start, edits[at]?.start).join(""));
  const switches = edits.map(({ was, now, probability }) => {
    const share = `${Math.round(100 * probability)}%`;
    const button = element("button", {
      "aria-pressed": "true",
      "aria-label": `Change ${was} to ${now}, ${share}`,
      onclick: () => (button.ariaPressed = String(button.ariaPressed !== "true")),
    }, element("del", {}, was), element("ins", {}, now), element("small", {}, share));
    return button;
  });
  const chosen = (at) => (at === edits.length ? "" : edits[at][switches[at].ariaPressed === "true" ? "now" : "was"]);
  const apply = () => accept(stretches.map((stretch, at) => stretch + chosen(at)).join(""));
  return [
    element("p", { class: "edits text" }, ...stretches.flatMap((stretch, at) => [stretch, switches[at] ?? ""])),
    element("button", { id: "apply", onclick: apply }, "Apply the edits that are on"),
  ];
}

function download(rows) {
  // A spreadsheet would run a cell that begins like a formula.
  const cell = (value) =>
    typeof value === "string" ? `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"` : value ?? "";
  const file = new Blob(["\ufeff", ...rows.map((row) => `${row.map(cell).join(",")}\r\n`)], { type: "text/csv" });
  const link = element("a", { href: URL.createObjectURL(file), download: "surprisal.csv" });
  link.click();
  URL.revokeObjectURL(link.href);
}

function closeAlternatives() {
  lookup?.abort();
  chosenWord?.removeAttribute("aria-pressed");
  if ($("#alternatives").contains(document.activeElement)) chosenWord?.focus();
  [chosenWord, $("#alternatives").hidden] = [null, true];
}

// Under the word if there is room, and otherwise above it.
function placeAlternatives() {
  if (!chosenWord) return;
  const [panel, word] = [$("#alternatives"), chosenWord.getBoundingClientRect()];
  const { clientWidth, clientHeight } = document.documentElement;
  const isAbove = word.bottom + panel.offsetHeight > clientHeight && word.top >= panel.offsetHeight;
  panel.style.left = `${scrollX + Math.max(0, Math.min(word.left, clientWidth - panel.offsetWidth - 4))}px`;
  panel.style.top = `${scrollY + (isAbove ? word.top - panel.offsetHeight : word.bottom)}px`;
  panel.scrollIntoView({ block: "nearest" });
}

async function alternatives(scored, word, side, button) {
  closeAlternatives();
  const [panel, { signal }] = [$("#alternatives"), (lookup = new AbortController())];
  (chosenWord = button).setAttribute("aria-pressed", "true");
  const [, opening, core] = word.word.match(/^(\p{P}*)(.*?)\p{P}*$/su).map((part) => [...part]);
  const [start, end] = core.length ? [word.start + opening.length, word.start + opening.length + core.length] : [word.start, word.end];
  const own = slice(scored.text, start, end);
  const title = element("h2", {}, side === "left" ? `Likeliest next words, where “${own}” stands` : `In place of “${own}”`);
  const show = (content) => {
    panel.replaceChildren(title, content);
    panel.hidden = false;
    placeAlternatives();
  };
  show(element("p", { class: "quiet" }, "Looking…"));
  panel.focus({ preventScroll: true });

  const [prefix, suffix] = [slice(scored.text, 0, start), slice(scored.text, end)];
  const wanted = side === "left" ? { left_only: true, next: 5 } : { alternatives: 5 };
  try {
    const { spans } = await ask("/score", { text: scored.text, span: [start, end], effort: 1, ...wanted }, signal);
    const items = (spans[0].next ?? spans[0].alternatives ?? []).map(({ word: other, probability }) => {
      const label = other === own ? [element("mark", {}, other), " (yours)"] : [other];
      return choice(probability, label, prefix + other + suffix);
    });
    show(items.length ? element("ol", { class: "fills" }, ...items) : element("p", {}, "It is too long to replace."));
  } catch (error) {
    if (!signal.aborted) show(element("p", { role: "alert" }, error.message));
  }
}

const withBreaks = (text) => text.split(/(\n)/).map((part) => (part === "\n" ? element("span", { class: "break" }, part) : part));

const actions = {
  fill: ["Filling…", async (text, signal) => {
    if (hintFor(text)) return "";
    if (!text.includes("___")) throw new Error("The text has no gap; write ___ where something is missing.");
    const { fills } = await ask("/fill", { text }, signal);
    $("#result").append(fillList(fills));
    return "Choose a fill to accept it. Shares are of all the fills that could stand there.";
  }],

  // The left side comes in a hundredth of the time, so it does not wait for the other.
  score: ["Scoring…", async (text, signal) => {
    let scale;
    const table = numberTable();
    const show = (scored, side, title) => {
      if (!scale) $("#result").append(legend((scale = hottest(scored))), table.view);
      table.view.before(...heatMap(scored, side, title, scale));
      table.show(scored.words);
    };
    if (!isMasked) show(await ask("/score", { text, markup: false, left_only: true }, signal), "left", "Surprisal from the left");
    const both = await ask("/score", { text, markup: false, effort: 1 }, signal);
    show(both, "both", `From both sides${both.both_kind === "estimate" ? ", estimated" : ""}`);
    return "Choose a word for its alternatives.";
  }],

  correct: ["Correcting…", async (text, signal) => {
    const corrected = await ask("/correct", { text }, signal);
    if (!corrected.edits.length) return "Nothing seems to be wrong.";
    $("#result").append(...editList(corrected));
    return "Choose an edit to reject it, and again to accept it.";
  }],

  generate: ["Generating…", async (text, signal) => {
    const [temperature, tokens, perPass] = ["#temperature", "#tokens", "#pace select"].map((id) => Number($(id).value));
    if (!$("#tokens").checkValidity() || !tokens) throw new Error(`Give a whole number of tokens, from 1 to ${$("#tokens").max}.`);
    const asked = { text, stream: true, temperature, max_tokens: tokens, per_pass: perPass || null };
    const view = element("p", { class: "written text" });
    let [shown, written] = [0, ""];
    // It is there from the first word, so that a text which is stopped can be kept.
    const keep = element("button", { hidden: "", onclick: () => accept(text + written) }, "Accept");
    $("#result").append(view, keep);
    let top = scrollY;
    const passes = []; // what each forward pass added
    for await (const frame of events(await call("/generate", asked, signal))) {
      if (frame.error) throw new Error(frame.error);
      await new Promise((resume) => setTimeout(resume, shown + FRAME_MILLISECONDS - performance.now()));
      signal.throwIfAborted();
      shown = performance.now();
      const later = (frame.later ?? []).map((piece) =>
        element("span", { class: piece === null ? "mask" : "early" }, ...withBreaks(piece ?? " ░░")));
      const end = element("span", { id: "end" });
      const added = frame.text.startsWith(written) ? frame.text.slice(written.length) : null;
      if (added === null) passes.length = 0;
      if (added !== "") passes.push(element("span", { class: "pass" }, ...withBreaks(added ?? frame.text)));
      view.replaceChildren(element("span", { class: "prompt" }, text), ...passes, ...later, end);
      // Under full attention the masks run far ahead, so it is the first block that stays in view.
      // The view follows only until the reader scrolls up.
      if (scrollY >= top) {
        (later[Math.min(later.length, 32) - 1] ?? end).scrollIntoView({ block: "nearest" });
        top = scrollY;
      }
      [written, keep.hidden] = [frame.text, false];
      if (frame.finish) return `${frame.tokens} tokens in ${frame.passes} passes.`;
    }
    throw new Error("The server stopped before the end; try again.");
  }],
};

function start(name) {
  const [label, action] = actions[name];
  clear();
  resultFor = box.value;
  work(label, (signal) => action(box.value, signal));
}

async function describeModel() {
  try {
    const { model, method, options, masked } = await ask("/model");
    isMasked = masked;
    $("#model").textContent = method ? `${model} (${method})` : model;
    $("#pace").hidden = !options.includes("per_pass");
    $("#error").textContent = "";
  } catch (error) {
    $("#error").textContent = error.message;
  }
}

$("#ask").addEventListener("submit", (event) => {
  event.preventDefault();
  start(event.submitter.value);
});
$("#decoding").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  start("generate");
});
$("#key").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("#key input").value.trim();
  describeModel();
});
$("#stop").addEventListener("click", () => running?.abort());
for (const example of document.querySelectorAll("#examples button")) {
  example.addEventListener("click", () => {
    replaceText(example.dataset.text);
    start(example.dataset.action);
  });
}
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") chosenWord ? closeAlternatives() : running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    start(box.value.includes("___") || hintFor(box.value) ? "fill" : "score");
  }
});
document.addEventListener("click", (event) => {
  if (!event.target.closest("#alternatives, .words button")) closeAlternatives();
});
addEventListener("resize", placeAlternatives);
box.addEventListener("input", textChanged);
try {
  box.value = localStorage.getItem(STORED_TEXT) ?? box.value;
} catch {
  // Storage is forbidden.
}
textChanged();
describeModel();
