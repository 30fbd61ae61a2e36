// A request seen another way: as the prompt that the model reads, or as a shell command.

import { CHAT_URL, hasKey, requestJson } from "./api.js";
import { byId, element } from "./dom.js";

// Characters that a terminal may act on, or that hide what a command says. JSON can spell them out.
const UNSEEN = /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;
const IMAGE_DATA = /("data:image\/\w+;base64,.{16})([^"\\]{64}[^"\\]*)/g;
// An image is many copies of one token, such as <image> or [IMG].
const IMAGE_TOKENS = /([<[][^\s<>[\]]{1,40}[>\]])\1{7,}/g;
const shown = byId("viewer-text");
// The dialog shows images in short, but this is what is copied or saved.
let wholeText = "";

export async function showPrompt(body) {
  const { tokens, count, max_model_len: most } = await requestJson("tokenize", body);
  const { prompt } = await requestJson("detokenize", { tokens });
  const hasImages = body.messages.some(({ content }) => Array.isArray(content));
  const counted = (run, token) => `${token}×${run.length / token.length}`;
  show({
    title: "Rendered prompt",
    text: prompt,
    short: hasImages ? prompt.replace(IMAGE_TOKENS, counted) : prompt,
    note: `${count.toLocaleString("en")} of ${most.toLocaleString("en")} tokens.`,
    fileName: "prompt.txt",
  });
}

export async function copyCurl(body) {
  const command = curl(body);
  const counted = (_, start, rest) => `${start}… ${rest.length.toLocaleString("en")} more characters`;
  show({
    title: "The request, for curl",
    text: command,
    short: command.replace(IMAGE_DATA, counted),
    note: hasKey() ? "Set PREFRONTAL_API_KEY before you run it." : "",
    fileName: "request.sh",
  });
  await copy();
}

/** The shell expands nothing in a quoted here-document, and no line of JSON can be the word that ends it. */
function curl(body) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return [
    `curl --no-buffer --globoff '${CHAT_URL.href.replaceAll("'", "%27")}' \\`,
    ...(hasKey() ? ['  --header "authorization: Bearer $PREFRONTAL_API_KEY" \\'] : []),
    "  --header 'content-type: application/json' \\",
    "  --data-binary @- <<'JSON'",
    JSON.stringify(body, null, 2).replace(UNSEEN, escape),
    "JSON\n",
  ].join("\n");
}

function show({ title, text, short, note, fileName }) {
  wholeText = text;
  shown.textContent = short;
  const shortened = short === text ? "" : "Images are shortened here, and whole in what you copy or save. ";
  byId("viewer-title").textContent = title;
  byId("viewer-note").replaceChildren(note, " ", shortened, "");
  byId("viewer-save").onclick = () => save(fileName);
  byId("viewer").showModal();
}

async function copy() {
  const outcome = byId("viewer-note").lastChild;
  try {
    await navigator.clipboard.writeText(wholeText);
    outcome.data = "Copied.";
  } catch {
    // Browsers give the clipboard only to pages from localhost or over TLS.
    getSelection().selectAllChildren(shown);
    outcome.data = "Press Ctrl+C or ⌘C to copy.";
  }
}

function save(fileName) {
  const href = URL.createObjectURL(new Blob([wholeText]));
  element("a", { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

byId("viewer-copy").onclick = copy;
addEventListener("copy", (event) => {
  if (!byId("viewer").open || !getSelection().toString().includes(shown.textContent.trim())) return;
  event.clipboardData.setData("text/plain", wholeText);
  event.preventDefault();
});
