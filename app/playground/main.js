// The conversation, and the composer that drives it.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { applyExample, buildRequest } from "./settings.js";
import { checkServer } from "./status.js";
import { inspect } from "./tooltip.js";
import { Turn } from "./turn.js";
import { copyCurl, showPrompt } from "./viewer.js";

const message = byId("message");
const transcript = byId("transcript");
const scroller = byId("scroller");
let turns = [];
let running = null;
let followsOutput = true;

/** `action`, with whatever it throws shown above the composer. */
const reporting = (action) => async (argument) => {
  byId("problem").textContent = "";
  try {
    await action(argument);
  } catch (error) {
    byId("problem").textContent = error.message;
    if (error instanceof Refusal) checkServer();
  }
};

const actions = {
  answer: reporting((results) => ask(results, turns)),
  regenerate: reporting(() => ask(turns.at(-1).input, turns.slice(0, -1))),
  showPrompt: reporting(showPrompt),
  copyCurl: reporting(copyCurl),
};

const requestAfter = (earlier, input) => buildRequest([...earlier.flatMap((turn) => turn.messages()), ...input]);
const draft = () => [{ role: "user", content: message.value }];

/** A request that is refused leaves the conversation as it was. */
async function ask(input, earlier) {
  const before = turns;
  const turn = new Turn(input, requestAfter(earlier, input), actions);
  showTurns([...earlier, turn]);
  setRunning(new AbortController());
  try {
    await turn.run(running.signal);
  } catch (error) {
    showTurns(before);
    throw error;
  } finally {
    setRunning(null);
  }
}

function showTurns(next) {
  for (const turn of turns.filter((each) => !next.includes(each))) turn.node.remove();
  transcript.append(...next.filter((turn) => !turn.node.isConnected).map((turn) => turn.node));
  turns = next;
  followsOutput = true;
  inspect(null);
}

function setRunning(controller) {
  // The button that was pressed is about to be hidden, and would take the keyboard's place with it.
  if (controller || document.activeElement === byId("stop")) message.focus();
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

const send = reporting(async () => {
  const input = draft();
  message.value = "";
  try {
    await ask(input, turns);
  } catch (error) {
    message.value = input[0].content + message.value;
    throw error;
  }
});

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running && message.value.trim()) send();
};

message.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  message.form.requestSubmit();
};

byId("stop").onclick = () => running?.abort();
byId("preview-prompt").onclick = reporting(() => showPrompt(requestAfter(turns, draft())));
byId("preview-curl").onclick = reporting(() => copyCurl(requestAfter(turns, draft())));
byId("new-chat").onclick = reporting(() => {
  running?.abort();
  showTurns([]);
  message.focus();
});

for (const button of document.querySelectorAll("[data-example]")) {
  button.onclick = () => {
    applyExample(button.dataset);
    message.value = button.dataset.example;
    message.form.requestSubmit();
  };
}

// The view follows a growing reply until the user scrolls up, and again once they are back at the end.
let lastTop = 0;
scroller.onscroll = () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) followsOutput = true;
  else if (scroller.scrollTop < lastTop) followsOutput = false;
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => {
  if (followsOutput) scroller.scrollTop = scroller.scrollHeight;
}).observe(transcript);

checkServer();
