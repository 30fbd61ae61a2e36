// A request seen another way: as the prompt that the model reads, or as a shell command.

import { CHAT_URL, hasKey, requestJson } from "./api.js";
import { byId } from "./dom.js";

// Characters that a terminal may act on, or that hide what a command says. JSON can spell them out.
const UNSEEN = /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;

export async function showPrompt(body) {
  const { tokens, count, max_model_len: most } = await requestJson("tokenize", body);
  const { prompt } = await requestJson("detokenize", { tokens });
  show("Rendered prompt", prompt, `${count.toLocaleString("en")} of ${most.toLocaleString("en")} tokens.`);
}

export async function copyCurl(body) {
  show("The request, for curl", curl(body), hasKey() ? "Set PREFRONTAL_API_KEY before you run it." : "");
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

function show(title, text, note) {
  byId("viewer-title").textContent = title;
  byId("viewer-text").textContent = text;
  byId("viewer-note").replaceChildren(note, " ", "");
  byId("viewer").showModal();
}

async function copy() {
  const outcome = byId("viewer-note").lastChild;
  try {
    await navigator.clipboard.writeText(byId("viewer-text").textContent);
    outcome.data = "Copied.";
  } catch {
    // Browsers give the clipboard only to pages from localhost or over TLS.
    getSelection().selectAllChildren(byId("viewer-text"));
    outcome.data = "Press Ctrl+C or ⌘C to copy.";
  }
}

byId("viewer-copy").onclick = copy;
