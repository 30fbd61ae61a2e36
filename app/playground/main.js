// The conversation, and the buttons that drive it.

import { attachmentsRead } from "./attachments.js";
import { byId } from "./dom.js";
import { draft, takeDraft } from "./draft.js";
import { followOutput } from "./following.js";
import { reporting } from "./problem.js";
import { applyExample, buildRequest } from "./settings.js";
import { checkServer } from "./status.js";
import { inspect } from "./tooltip.js";
import { Turn } from "./turn.js";
import { copyCurl, showPrompt } from "./viewer.js";

const message = byId("message");
let turns = [];
let running = null;

const actions = {
  answer: reporting((results) => ask(results, turns)),
  regenerate: reporting(() => ask(turns.at(-1).input, turns.slice(0, -1))),
  showPrompt: reporting(showPrompt),
  copyCurl: reporting(copyCurl),
};

const requestAfter = (earlier, input) => buildRequest([...earlier.flatMap((turn) => turn.messages()), ...input]);

/** If the request is refused or stopped before its first token, the chat is as it was, and `undo` is called. */
async function ask(input, earlier, undo) {
  const before = turns;
  let turn;
  try {
    turn = new Turn(input, requestAfter(earlier, input), actions);
    showTurns([...earlier, turn]);
    setRunning(new AbortController());
    await turn.run(running.signal);
    checkServer();
  } finally {
    setRunning(null);
    if (!turn?.hasReply) {
      // After New chat, there is nothing to go back to.
      if (turns.includes(turn)) showTurns(before);
      undo?.();
    }
  }
}

function showTurns(next) {
  for (const turn of turns.filter((each) => !next.includes(each))) turn.node.remove();
  byId("transcript").append(...next.filter((turn) => !turn.node.isConnected).map((turn) => turn.node));
  for (const turn of next) turn.setLast(turn === next.at(-1));
  turns = next;
  followOutput();
  inspect(null);
}

function setRunning(controller) {
  // The button that was pressed is about to be hidden, and would take the keyboard's place with it.
  if (controller || document.activeElement === byId("stop")) message.focus();
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

const openResults = () => turns.at(-1)?.results() ?? [];

/** What Send sends: the results of the last reply's calls, if any is filled in, and then the message. */
function typedInput() {
  const results = openResults();
  return [...(results.some((result) => result.content) ? results : []), ...draft()];
}

/** The request of Send. With nothing typed it is that of Send results, and with no calls that of Regenerate. */
async function nextRequest() {
  await attachmentsRead();
  const typed = typedInput();
  const input = typed.length ? typed : openResults();
  if (input.length) return requestAfter(turns, input);
  if (turns.length) return requestAfter(turns.slice(0, -1), turns.at(-1).input);
  throw new Error("Write a message first.");
}

const send = reporting((input) => ask(input, turns, takeDraft()));

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await attachmentsRead();
  const input = typedInput();
  if (!running && input.length) send(input);
};

message.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  message.form.requestSubmit();
};

byId("stop").onclick = () => running?.abort();
byId("preview-prompt").onclick = reporting(async () => showPrompt(await nextRequest()));
byId("preview-curl").onclick = reporting(async () => copyCurl(await nextRequest()));
byId("new-chat").onclick = reporting(() => {
  running?.abort();
  showTurns([]);
  message.focus();
});

for (const button of document.querySelectorAll("[data-example]")) {
  button.onclick = reporting(() => {
    applyExample(button.dataset);
    return ask([{ role: "user", content: button.dataset.example }], turns);
  });
}

// These buttons give their place to others, on which the second half of a double click would land.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("#send, #stop, .reply button")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", ignoreRepeatedClick, { capture: true });

checkServer();
