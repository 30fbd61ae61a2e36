// The conversation, and the buttons that drive it.

import { Attachment, attachmentsRead } from "./attachments.js";
import { byId } from "./dom.js";
import { draft, draftMessages, setDraft, takeDraft } from "./draft.js";
import { follow } from "./following.js";
import { adapterName } from "./model.js";
import { reporting } from "./problem.js";
import { keepChat, savedChat } from "./saved-chat.js";
import { applyExample, buildRequest, replacedSettings } from "./settings.js";
import { checkServer } from "./status.js";
import { inspect } from "./tooltip.js";
import { Turn } from "./turn.js";
import { copyCurl, showPrompt } from "./viewer.js";

const message = byId("message");
const followOutput = follow(byId("scroller"), byId("transcript"));
let turns = [];
let running = null;
// For the running request: its `turn`, the turns `before` it, and the draft that it has `taken`, if any.
let asked = null;

const actions = {
  answer: reporting((results) => ask(results, turns)),
  regenerate: reporting(() => ask(turns.at(-1).input, turns.slice(0, -1), { results: turns.at(-1).typedResults() })),
  showPrompt: reporting(showPrompt),
  copyCurl: reporting(copyCurl),
};

const messagesOf = (some) => some.flatMap((turn) => turn.messages());
const requestAfter = (earlier, input) => buildRequest([...messagesOf(earlier), ...input]);

/** If the request is refused or stopped before its first token, the chat and the draft are as they were. */
async function ask(input, earlier, { takesDraft, results = [] } = {}) {
  const turn = new Turn(input, requestAfter(earlier, input), adapterName(), actions);
  asked = { turn, before: turns, taken: takesDraft ? takeDraft() : undefined };
  showTurns([...earlier, turn]);
  setRunning(new AbortController());
  try {
    await turn.run(running.signal, { replaced: replacedSettings(), results });
    checkServer();
  } finally {
    setRunning(null);
    if (!turn.hasReply) {
      const kept = keptState();
      showTurns(kept.turns);
      setDraft(kept.draft);
    }
    asked = null;
    save();
  }
}

/** The turns and the draft that would be left if the running request ended now. */
function keptState() {
  if (!asked || asked.turn.hasReply) return { turns, draft: draft() };
  // After New chat, there is nothing to go back to.
  return { turns: turns.includes(asked.turn) ? asked.before : turns, draft: draft(asked.taken) };
}

const save = keepChat(() => {
  const kept = keptState();
  return { turns: kept.turns.map((turn) => turn.snapshot()), draft: kept.draft };
});

function restore() {
  const { chat, lost } = savedChat();
  if (!chat) return;
  const restored = [];
  for (const saved of chat.turns) restored.push(Turn.restored(saved, messagesOf(restored), actions));
  showTurns(restored);
  // The user may have typed before this script ran.
  setDraft(draft({ ...chat.draft, images: chat.draft.images.filter((image) => image instanceof Attachment) }));
  if (lost.length) throw new Error(`The browser has not kept ${lost.join(", ")}.`);
}

function showTurns(next) {
  for (const turn of turns.filter((each) => !next.includes(each))) turn.node.remove();
  byId("transcript").append(...next.filter((turn) => !turn.node.isConnected).map((turn) => turn.node));
  for (const turn of next) turn.setLast(turn === next.at(-1));
  turns = next;
  followOutput();
  inspect(null);
  save();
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
  return [...(results.some((result) => result.content) ? results : []), ...draftMessages()];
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

const send = reporting((input) => ask(input, turns, { takesDraft: true }));

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await attachmentsRead();
  const input = typedInput();
  if (!running && input.length) send(input);
};

message.onkeydown = (event) => {
  if (event.isComposing) return;
  // A key that is held may have closed a tooltip or a dialog first.
  if (event.key === "Escape" && !event.repeat) running?.abort();
  if (event.key !== "Enter" || event.shiftKey) return;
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

reporting(restore)();
checkServer();
