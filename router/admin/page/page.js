// Whatever comes from the balancer enters the page as a text node or an attribute, never as markup.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const STAGES = ["admission", "queue", "prefill", "transfer", "decode", "wait", "retry"];

const $ = (id) => document.getElementById(id);
let key = sessionStorage.getItem("key");
let asking = new AbortController();

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const cell = (text, kind = "", title = text) => html("td", { class: kind, title }, text);
const count = (value) => cell(value?.toLocaleString("en") ?? "", "n");
const short = (url) => url.replace(/^http:\/\//, "");
const rounded = (value) => Number(value.toPrecision(3));
const time = (seconds) => (seconds < 1 ? `${rounded(seconds * 1000)} ms` : `${rounded(seconds)} s`);
const size = (bytes) => (bytes < 1e9 ? `${rounded(bytes / 1e6)} MB` : `${rounded(bytes / 1e9)} GB`);
const call = (path, options) => fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });

function table(id, rows) {
  const none = [[html("td", { colspan: 9, class: "dim" }, "None yet")]];
  $(id).replaceChildren(...(rows.length ? rows : none).map((cells) => html("tr", {}, ...cells)));
}

function workerRow(worker) {
  const pool = `${Math.round(worker.pool_use * 100)}% of ${worker.pool_tokens?.toLocaleString("en") ?? "?"}`;
  return [
    cell(worker.pod ?? short(worker.url), "", worker.url),
    cell(worker.role + (worker.serves_both_roles ? ", serving both" : "")),
    cell(worker.model ?? ""),
    cell(worker.status, { ok: "good", starting: "dim", draining: "dim" }[worker.status] ?? "bad"),
    count(worker.requests),
    count(worker.waiting_tokens),
    html("td", {}, html("meter", { value: worker.pool_use, high: 0.9, optimum: 0 }), pool),
    count(worker.quarantined_tokens),
    cell(worker.spec_accept_length?.toFixed(2) ?? "", "n"),
  ];
}

function switchRow(change, name) {
  return [cell(name(change.url)), cell(change.role), cell(time(change.age), "n"), cell(change.reason, "why")];
}

function transferRow(link, name) {
  const amounts = [count(link.count), cell(size(link.bytes), "n"), cell(time(link.wait), "n", "Median, after prefill")];
  return [cell(name(link.prefill)), cell(name(link.decode)), cell(link.backend), ...amounts];
}

function requestRow(request, longest, name) {
  const bars = request.bars.map(({ stage, seconds }) => {
    const bar = html("span", { class: stage, title: `${stage}: ${time(seconds)}` });
    bar.style.width = `${(100 * seconds) / longest}%`;
    return bar;
  });
  const way = request.attempts.map(({ prefill, decode, outcome }) =>
    [prefill && `${name(prefill)} →`, name(decode), outcome && `(${outcome})`].filter(Boolean).join(" "),
  );
  const status = `${request.status ?? "open"}${way.length > 1 ? `, ${way.length} attempts` : ""}`;
  return [
    cell(request.id, "id", `${request.id} ${request.path}`),
    cell(status, request.status === 200 ? "good" : request.status ? "bad" : "dim", way.join("\n")),
    ...[request.prompt_tokens, request.cached_tokens, request.tokens].map(count),
    cell(time(request.seconds), "n"),
    html("td", { class: "fall" }, html("div", { class: "bars" }, ...bars)),
  ];
}

function plot(name, status) {
  const [left, right, top, bottom] = [58, 552, 8, 110];
  const points = status.points.filter((point) => point[name] !== null);
  const most = Math.max(0.001, ...points.map((point) => point[name]));
  const unit = 10 ** Math.floor(Math.log10(most));
  const ceiling = Math.ceil(most / unit) * unit;
  const span = Math.ceil(Math.max(1, ...points.map((point) => point.age)) / 10) * 10;
  const height = (seconds) => bottom - ((bottom - top) * seconds) / ceiling;
  $(name).replaceChildren(
    ...[0, ceiling / 2, ceiling].flatMap((seconds) => [
      svg("line", { x1: left, x2: right, y1: height(seconds), y2: height(seconds) }),
      svg("text", { x: left - 6, y: height(seconds) + 4, "text-anchor": "end" }, time(seconds)),
    ]),
    svg("text", { x: left, y: 126 }, `${span} s ago`),
    svg("text", { x: right, y: 126, "text-anchor": "end" }, "now"),
    ...points.map((point) =>
      svg("circle", { cx: right - ((right - left) * point.age) / span, cy: height(point[name]), r: 2.5 }),
    ),
  );
  const shares = Object.entries(status.latency[name] ?? {});
  $(`${name}-summary`).textContent = shares.map(([share, seconds]) => `${share} ${time(seconds)}`).join(" · ");
}

function show(status) {
  const pods = new Map(status.workers.map((worker) => [worker.url, worker.pod]));
  const name = (url) => pods.get(url) ?? short(url);
  const longest = Math.max(...status.requests.map((request) => request.seconds));
  const up = status.workers.filter((worker) => worker.status === "ok").length;
  const requests = `${status.open_requests} open requests, ${status.queued_requests} not yet at a worker`;
  say(`${status.draining ? "Draining · " : ""}${up} of ${status.workers.length} workers up · ${requests}`, !up);
  table("workers", status.workers.map(workerRow));
  $("roles").hidden = !(status.balance.length || status.switches.length);
  $("balance").replaceChildren(...status.balance.map((each) => html("p", {}, `${each.model ?? "Now"}: ${each.verdict}`)));
  table("switches", status.switches.map((change) => switchRow(change, name)));
  table("transfers", status.transfers.map((link) => transferRow(link, name)));
  table("requests", status.requests.map((request) => requestRow(request, longest, name)));
  plot("first_token", status);
  plot("per_token", status);
  const models = [...new Set(status.workers.map((worker) => worker.model).filter(Boolean))].sort();
  if (String(models) !== String([...$("model").options].map((option) => option.value))) {
    $("model").replaceChildren(...models.map((model) => html("option", { value: model }, model)));
  }
}

function say(text, bad) {
  $("state").textContent = text;
  $("state").className = bad ? "bad" : "";
}

async function refresh() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(PATIENCE_MS) });
    const locked = response.status === 401;
    $("unlock").hidden = !locked;
    document.querySelector("main").hidden = locked;
    if (locked) say(key ? "That key is wrong." : "Locked", key);
    else if (response.ok) show(await response.json());
    else say(`The balancer answers ${response.status}, so this is out of date.`, true);
  } catch {
    say("The balancer does not answer, so this is out of date.", true);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    if (lines.includes("data: [DONE]")) rest = null;
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
    if (rest === null) return;
  }
  throw new Error("the answer broke off");
}

async function ask() {
  asking.abort();
  const { signal } = (asking = new AbortController());
  const [chat, content] = [$("chat").checked, $("prompt").value];
  const prompt = chat ? { messages: [{ role: "user", content }] } : { prompt: content };
  const body = JSON.stringify({ ...prompt, model: $("model").value || undefined, max_tokens: 256, stream: true });
  $("answer").replaceChildren();
  try {
    const response = await call(chat ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal });
    for await (const { error, choices } of response.ok ? events(response) : [await response.json()]) {
      if (error) throw new Error(error.message);
      const { text, delta } = choices[0] ?? {};
      $("answer").append(text ?? (delta?.reasoning_content ?? "") + (delta?.content ?? ""));
    }
  } catch (error) {
    if (!signal.aborted) $("answer").append(html("div", { class: "bad" }, error.message));
  }
}

$("legend").append(...STAGES.flatMap((stage) => [html("i", { class: stage }), stage]));
$("try").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim().replace(/[^ -~]/g, "?"); // no key has others, and fetch would throw
  sessionStorage.setItem("key", key);
  refresh();
};

await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  if (!$("paused").checked && !document.hidden) await refresh();
}
