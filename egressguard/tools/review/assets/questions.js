
// Held requests. This follows page.js in one script, and only with --ask.

const QUESTIONS_POLL_MS = 1000;
// The sandbox can open and withdraw questions, to slide another one under a click that is on its way.
const SETTLE_MS = 700;
const BUTTONS = { approve: "Approve for 1 hour", once: "Approve once", reject: "Reject" };
const REQUEST_BUTTONS = { approve: "Send this request", reject: "Reject" };
const plainTitle = document.title;
const questionRows = new Map();

function tell(text) {
  byId("answered").textContent = text;
}

async function answer(question, choice) {
  const target = `${question.host}:${question.port}`;
  try {
    const response = await fetch(`answer${location.search}&id=${question.id}&answer=${choice}`, {
      method: "POST",
      // Under the page's no-referrer, some browsers would send "Origin: null".
      referrerPolicy: "strict-origin",
    });
    tell(response.ok ? `${choice === "reject" ? "Rejected" : "Approved"} ${target}` : await response.text());
    await fetchQuestions();
  } catch {
    tell(`The guard does not answer, so ${target} may still be waiting`);
  }
}

function requestParts({ method, url, operations, headers, body }) {
  return [
    make("p", "host", `${method} ${url}`),
    ...operations.map((operation) => make("p", "host", operation)),
    withAttributes(make("pre", "request", `${headers.join("\n")}\n\n${body}`), { tabindex: "0" }),
  ];
}

// An answer ends with its guard, and a run has its own.
function buttonsFor({ request, run }) {
  if (request) return REQUEST_BUTTONS;
  return run ? { ...BUTTONS, approve: "Approve for this run, up to 1 hour" } : BUTTONS;
}

function questionRow(question) {
  const target = `${question.host}:${question.port}`;
  const buttons = Object.entries(buttonsFor(question)).map(([choice, text]) => {
    const button = withAttributes(make("button", choice, text), { type: "button", "aria-label": `${text}: ${target}` });
    button.addEventListener("click", () => answer(question, choice));
    return button;
  });
  const facts = make("p", "note");
  const about = make("div", "",
    question.request ? requestParts(question.request) : make("p", "host", hostName(target)),
    facts,
    question.warnings.map((warning) => make("p", "warning", withCode(warning))),
    question.request ? [] : make("p", "note", "For good: ", make("code", "", `${question.command} --always`)));
  return { element: make("li", "", about, make("div", "buttons", buttons)), facts, buttons };
}

function settle(row) {
  const top = row.element.offsetTop;
  if (row.top === top) return;
  row.top = top;
  const disable = (disabled) => row.buttons.forEach((button) => (button.disabled = disabled));
  disable(true);
  clearTimeout(row.timer);
  row.timer = setTimeout(disable, SETTLE_MS, false);
}

function drawQuestions(questions) {
  for (const [id, row] of questionRows) {
    if (questions.some((question) => question.id === id)) continue;
    row.element.remove();
    questionRows.delete(id);
  }
  for (const question of questions) {
    if (!questionRows.has(question.id)) {
      questionRows.set(question.id, questionRow(question));
      byId("questions").querySelector("ul").append(questionRows.get(question.id).element);
    }
    const { client, run, peer, waiting, seconds_left: left } = question;
    const who = [`Client ${client}`, run ? `run ${run}` : `from ${peer}`].join(", ");
    questionRows.get(question.id).facts.textContent =
      `${who}. ${number(waiting)} request${waiting === 1 ? "" : "s"} held. Refused in ${left} s unless you answer.`;
  }
  byId("questions").classList.toggle("waiting", questions.length > 0);
  byId("questions-title").textContent = questions.length ? "Waiting for your answer" : "No request is waiting";
  document.title = questions.length ? `(${questions.length}) ${plainTitle}` : plainTitle;
  questionRows.forEach(settle);
}

async function fetchQuestions() {
  const response = await fetch(`questions.json${location.search}`);
  drawQuestions(response.ok ? await response.json() : []);
  return response.status;
}

// This goes on while the page is paused or hidden, so that the tab's title shows what is waiting.
async function pollQuestions() {
  const status = await fetchQuestions().catch(() => drawQuestions([]));
  if (status !== 403) setTimeout(pollQuestions, QUESTIONS_POLL_MS);
}

byId("questions").hidden = false;
byId("read-only").hidden = true;
pollQuestions();
