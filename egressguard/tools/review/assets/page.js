"use strict";
// Every string in the data may be hostile. `make` adds strings only as text nodes, and nothing here parses HTML.

const POLL_MS = 2000;
const HOSTS_AT_ONCE = 25;
const SPANS = { hour: 3600, day: 86400, week: 604800, all: Infinity };
const DECISIONS = { deny: "Refused", would_deny: "Would be refused", error: "Failed" };
const SENDER_FILTERS = ["sandbox", "run"];
const SANDBOXES_SHOWN = 3;
const COLUMNS = { host: "Host", count: "Count", reason: "Reason", client: "Client", seen: "Seen", action: "What to do" };

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");
const sum = (items, name) => items.reduce((total, item) => total + item[name], 0);
const shown = { attempts: 8, refused: HOSTS_AT_ONCE, failed: 8, uploads: 8 };
const drawn = new Map();
let data = JSON.parse(byId("data").textContent);
let paused = false;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Redraws only on a change, and gives the focus back, so that an update does not disturb a keyboard user.
function draw(container, facts, build) {
  const signature = JSON.stringify(facts);
  if (drawn.get(container) === signature) return;
  drawn.set(container, signature);
  const focused = container.contains(document.activeElement) && document.activeElement.dataset.key;
  container.replaceChildren(...[build()].flat().filter(Boolean));
  if (!focused) return;
  const keyed = [...container.querySelectorAll("[data-key]")];
  (keyed.find((element) => element.dataset.key === focused) ?? keyed.at(-1))?.focus({ preventScroll: true });
}

function size(bytes) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

const DAY = { month: "short", day: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

function when(time, parts = { ...DAY, ...CLOCK }) {
  const date = new Date(typeof time === "number" ? time * 1000 : time);
  const thisYear = date.getFullYear() === new Date().getFullYear();
  return date.toLocaleString("en-GB", parts.day && !thisYear ? { ...parts, year: "numeric" } : parts);
}

function withCode(text) {
  return text.split("`").map((part, position) => (position % 2 ? make("code", "", part) : part));
}

// A line may break after a dot. A label is broken only if it is wider than the column.
function hostName(host) {
  return host.split(/(?<=\.)/).map((label) => make("span", "label", label));
}

function wanted(name, value) {
  return !byId(name).value || byId(name).value === value;
}

function found(item, ...texts) {
  const text = texts.join(" ").toLowerCase();
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const recent = Date.parse(item.last) / 1000 >= data.log.now - SPANS[byId("range").value];
  return recent && wanted("client", item.client) && words.every((word) => text.includes(word));
}

function matches(row) {
  const texts = [`${row.host}:${row.port ?? ""}`, row.reason, row.client, row.kind, row.sample, ...sandboxesOf(row)];
  return wanted("decision", row.decision) && wanted("reason", row.reason) && found(row, ...texts);
}

function sandboxesOf(row) {
  return [...new Set(row.senders.toSorted((a, b) => b.count - a.count).map((each) => each.sandbox).filter(Boolean))];
}

function senderIsChosen() {
  return SENDER_FILTERS.some((name) => byId(name).value);
}

function ofChosenSender(row) {
  if (!senderIsChosen()) return [row];
  const senders = row.senders.filter((sender) => SENDER_FILTERS.every((name) => wanted(name, sender[name])));
  return senders.length ? [{ ...row, senders, count: sum(senders, "count") }] : [];
}

function drawChoices() {
  const senders = data.log.rows.flatMap((row) => row.senders);
  for (const name of ["decision", "reason", "client", ...SENDER_FILTERS]) {
    const select = byId(name);
    const chosen = select.value;
    const seen = [...data.log.rows, ...data.log.uploads, ...senders].map((item) => item[name]);
    const values = [...new Set([...seen, chosen].filter(Boolean))].sort();
    select.parentElement.hidden = SENDER_FILTERS.includes(name) && !values.length;
    draw(select, values, () => [new Option("All", ""), ...values.map((value) => new Option(value, value))]);
    select.value = chosen;
  }
}

function drawAlerts() {
  const { errors = [], logUnwritable, mode } = data.policy ?? {};
  const { notes } = data.log;
  const grave = (title, lines) => make("div", "alert grave", make("strong", "", title), lines);
  draw(byId("alerts"), [errors, logUnwritable, mode, notes], () => [
    logUnwritable && grave("The decision log cannot be written, so everything new is refused.", []),
    errors.length &&
      grave("The policy file is invalid. The last good policy stays in force.", errors.map((text) => make("code", "", text))),
    mode?.includes("report") && make("p", "alert", `Report mode${mode.match(/ for .*/) ?? ""}: unlisted public hosts are logged and let through.`),
    ...notes.map((note) => make("p", "alert", withCode(note))),
  ]);
}

function drawTotals() {
  const { totals, attempts, refusalsOnly } = data.log;
  const cards = [
    ["Metadata or private", number(attempts), attempts ? "deny" : ""],
    [DECISIONS.deny, number(totals.deny)],
    [DECISIONS.would_deny, number(totals.would_deny), totals.would_deny ? "would_deny" : ""],
    [DECISIONS.error, number(totals.error)],
    ...(refusalsOnly ? [] : [["Allowed", number(totals.allow)], ["Uploaded", size(totals.bytesUp)]]),
  ];
  draw(byId("totals"), cards, () =>
    cards.map(([label, value, kind]) => make("div", kind, make("dt", "", label), make("dd", "", value))));
}

function drawChart() {
  const { start, step, bars, points } = data.log.charts[byId("range").value];
  const stacks = Array.from({ length: bars }, () => ({ deny: 0, would_deny: 0, error: 0 }));
  for (const [bar, decision, reason, client, run, sandbox, count] of points) {
    const chosen = Object.entries({ decision, reason, client, run, sandbox }).every(([name, value]) => wanted(name, value));
    if (chosen && Object.hasOwn(DECISIONS, decision)) stacks[bar][decision] += count;
  }
  const kinds = Object.keys(DECISIONS).filter((kind) => sum(stacks, kind));
  const [seconds, unitName] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([least]) => step >= least);
  const each = `${step / seconds} ${unitName}`;
  draw(byId("legend"), [kinds, each], () => [
    `Each bar is ${each} `,
    ...kinds.map((kind) => make("span", `key ${kind}`, DECISIONS[kind])),
  ]);
  draw(byId("plot"), [start, step, stacks], () => {
    const highest = Math.max(2, ...stacks.map((stack) => stack.deny + stack.would_deny + stack.error));
    const unit = 2 * 10 ** Math.max(0, Math.floor(Math.log10(highest / 4)));
    const top = Math.ceil(highest / unit) * unit;
    const words = (count) => kinds.map((kind) => `${DECISIONS[kind]}: ${number(count(kind))}`).join(", ") || "None";
    const columns = stacks.map((stack, position) => {
      const parts = kinds.filter((kind) => stack[kind]).map((kind) => {
        const part = make("div", kind);
        part.style.height = `${(100 * stack[kind]) / top}%`;
        return part;
      });
      const title = `${when(start + position * step)}\n${words((kind) => stack[kind])}`;
      return withAttributes(make("div", "bar", parts), { title });
    });
    const parts = step * bars > 7 * 86400 ? DAY : step * bars > 86400 ? { ...DAY, ...CLOCK } : CLOCK;
    const label = `Since ${when(start)}. ${words((kind) => sum(stacks, kind))}`;
    return [
      make("div", "scale", [top, top / 2, 0].map((value) => make("span", "", number(value)))),
      withAttributes(make("div", "bars", columns), { role: "img", "aria-label": label }),
      make("div", "axis", [0, 1, 2, 3, 4].map((mark) => make("span", "", when(start + (step * bars * mark) / 4, parts)))),
    ];
  });
}

async function copy(code, button) {
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // The clipboard API is missing on an http:// page that is not on loopback.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
  }
  button.textContent = "Copied";
  byId("said").textContent = `Copied: ${code.textContent}`;
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function action(row) {
  if (row.allowedNow) return make("span", "tag good", "The policy now allows this");
  const note = row.note && make("p", "note", withCode(row.note));
  if (!row.command) return note;
  const command = row.command + byId("grant").value + (data.policy?.option ?? "");
  // A line may break between flags, but not at a hyphen inside one.
  const pieces = command.split(/ (?=--)/).flatMap((piece, position) => (position ? [" ", make("span", "", piece)] : piece));
  const code = make("code", "", pieces);
  const button = withAttributes(make("button", "", "Copy"), {
    type: "button",
    "aria-label": `Copy the command that allows ${row.host} on port ${row.port}`,
    "data-key": `${row.command} ${row.decision} ${row.reason} ${row.client}`,
  });
  button.addEventListener("click", () => copy(code, button));
  return [make("div", "command", code, button), note];
}

function sandboxList(names) {
  const more = names.length > SANDBOXES_SHOWN && `and ${number(names.length - SANDBOXES_SHOWN)} more`;
  return [...names.slice(0, SANDBOXES_SHOWN), more].filter(Boolean).map((name) => make("p", "sample sandbox", name));
}

function hostBody({ host, rows, count }) {
  const total = rows.length > 1 && make("p", "total", `${number(count)} in all`);
  const name = withAttributes(make("th", "c-host host", hostName(host), total), { scope: "rowgroup", rowspan: rows.length });
  return make("tbody", "", rows.map((row, position) => {
    const facts = [row.decision === "would_deny" && "would_deny", row.port && `port ${row.port}`, row.kind];
    return make("tr", "",
      position === 0 && name,
      make("td", "c-count", number(row.count)),
      make("td", "c-reason",
        make("span", `tag ${Object.hasOwn(DECISIONS, row.decision) ? row.decision : ""}`, row.reason ?? row.decision), " ",
        make("span", "port", facts.filter(Boolean).join(", ")),
        row.sample && make("p", "sample", row.sample)),
      make("td", "c-client", row.client ?? "-", sandboxList(sandboxesOf(row))),
      make("td", "c-seen", ["first", "last"].map((end) =>
        withAttributes(make("p", "", `${end} ${when(row[end])}`), { title: row[end] }))),
      make("td", "c-action", action(row)));
  }));
}

function moreButton(name, total) {
  if (total <= shown[name]) return null;
  const button = make("button", "more", `Show more (${number(total - shown[name])} left)`);
  button.addEventListener("click", () => {
    shown[name] += 4 * HOSTS_AT_ONCE;
    render();
  });
  return withAttributes(button, { type: "button", "data-key": "more" });
}

function byHost(rows) {
  const groups = new Map();
  for (const row of rows) groups.set(row.host, [...(groups.get(row.host) ?? []), row]);
  const order = byId("order").value;
  const hosts = [...groups].map(([host, own]) => ({
    host,
    rows: own.sort((a, b) => b.count - a.count),
    count: sum(own, "count"),
    first: Math.min(...own.map((row) => Date.parse(row.first))),
    last: Math.max(...own.map((row) => Date.parse(row.last))),
    metadata: own.some((row) => row.section === "metadata"),
  }));
  return hosts.sort((a, b) => b.metadata - a.metadata || b[order] - a[order] || b.last - a.last);
}

function drawHosts(name, sections) {
  const all = data.log.rows.filter((row) => sections.includes(row.section));
  const hosts = byHost(all.filter(matches).flatMap(ofChosenSender));
  const visible = hosts.slice(0, shown[name]);
  byId(name).hidden = name !== "refused" && !all.length;
  const facts = [visible, hosts.length, all.length, byId("grant").value, data.policy?.option];
  draw(byId(name).querySelector(".rows"), facts, () => {
    if (!hosts.length) return make("p", "empty", all.length ? "Nothing matches the filters." : "No refusals to show.");
    const head = Object.entries(COLUMNS).map(([key, text]) => withAttributes(make("th", `c-${key}`, text), { scope: "col" }));
    return [make("table", "", make("thead", "", make("tr", "", head)), visible.map(hostBody)), moreButton(name, hosts.length)];
  });
}

function drawUploads() {
  const merged = new Map();
  for (const upload of data.log.uploads.filter((each) => found(each, each.host, each.client))) {
    const parts = [upload, merged.get(upload.host)].filter(Boolean);
    merged.set(upload.host, { host: upload.host, up: sum(parts, "up"), connections: sum(parts, "connections") });
  }
  const hosts = [...merged.values()].sort((a, b) => b.up - a.up);
  byId("uploads").hidden = Boolean(data.log.refusalsOnly || senderIsChosen());
  draw(byId("uploads").querySelector(".rows"), [hosts, shown.uploads], () => {
    if (!hosts.length) return make("p", "empty", "No uploads to show.");
    const items = hosts.slice(0, shown.uploads).map(({ host, up, connections }) => {
      const fill = make("div");
      fill.style.width = `${(100 * up) / Math.max(1, hosts[0].up)}%`;
      const over = make("span", "note", ` in ${number(connections)} connection${connections === 1 ? "" : "s"}`);
      return make("li", "", make("span", "host", hostName(host)), make("span", "", make("b", "", size(up)), over), make("div", "meter", fill));
    });
    return [make("ul", "", items), moreButton("uploads", hosts.length)];
  });
}

function drawPolicy() {
  const { policy } = data;
  draw(byId("policy").querySelector(".rows"), policy, () => {
    if (!policy) return make("p", "empty", "This log has no record of loading a policy.");
    const allowing = policy.rules.filter((rule) => !rule.label.startsWith("deny ")).length;
    const cut = allowing && allowing < policy.entries ? `; the first ${allowing} are listed` : "";
    const facts = {
      File: policy.file ? make("code", "", policy.file) : withCode("None yet: run `egressguard init`"),
      Mode: make("span", `tag ${policy.mode === "enforce" ? "good" : "would_deny"}`, policy.mode ?? "unknown"),
      Entries: `${number(policy.entries ?? 0)} allow${cut}`,
      Hash: withAttributes(make("code", "", policy.sha256?.slice(0, 12)), { title: policy.sha256 }),
      Loaded: when(policy.loaded),
    };
    const rules = policy.rules.map((rule) => make("li", "", make("code", "", rule.label), " ", make("span", "note", rule.terms)));
    return [
      make("dl", "", Object.entries(facts).flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)])),
      rules.length && withAttributes(make("ul", "", rules), { tabindex: 0, "aria-label": "Entries", "data-key": "rules" }),
    ];
  });
}

function render() {
  if (!data) return;
  drawChoices();
  drawAlerts();
  drawTotals();
  drawHosts("attempts", ["metadata", "internal"]);
  drawChart();
  drawHosts("refused", ["refused"]);
  drawHosts("failed", ["failed"]);
  drawUploads();
  drawPolicy();
}

function setState(kind, text) {
  byId("state").className = kind;
  if (byId("state").textContent !== text) byId("state").textContent = text;
}

async function poll() {
  if (!paused && !(document.hidden && data)) {
    try {
      const response = await fetch(`review.json${location.search}`);
      if (response.status === 403) return setState("lost", "The guard has restarted: open the new URL that it printed");
      const fresh = await response.json();
      if (!paused) {
        data = fresh;
        render();
        const { progress } = data.log;
        setState("live", progress === null ? "Live" : `Reading the log: ${Math.floor(100 * progress)}%`);
      }
    } catch {
      setState("lost", "The guard does not answer. This may be out of date");
    }
  }
  setTimeout(poll, POLL_MS);
}

document.querySelector("main").addEventListener("input", render);
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    byId("search").focus();
  }
});
byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  setState("", paused ? "Paused" : "Resuming");
});

if (data) {
  byId("policy-title").textContent = "Policy last loaded";
  setState("", `Saved ${when(data.saved)}`);
  render();
} else {
  byId("pause").hidden = false;
  poll();
}
