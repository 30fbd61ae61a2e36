// The settings form, and the request that it describes. An empty field leaves the choice to the server.

import { byId } from "./dom.js";
import { adapterName, modelName } from "./model.js";
import { keepValues } from "./storage.js";

const ALTERNATIVES = 5;
// The chat and the way in which the page reads a reply.
const OWN_FIELDS = ["messages", "stream", "stream_options"];
const form = byId("settings");
const fields = form.elements;

/** Throws if a field is wrong, after bringing it into view. */
export function buildRequest(messages) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  return { ...formFields(messages), ...otherFields(), stream: true, stream_options: usage };
}

/** The names of the settings that the user has made, and that Other fields give another value. */
export function replacedSettings() {
  const own = formFields([]);
  const isSet = (name) => (name === "model" ? adapterName() : name in own && fields[name]);
  const isReplaced = ([name, value]) => isSet(name) && JSON.stringify(value) !== JSON.stringify(own[name]);
  return Object.entries(otherFields()).filter(isReplaced).map(([name]) => name);
}

function formFields(messages) {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const body = { model: modelName(), messages: [...system, ...messages] };
  for (const field of form.querySelectorAll("[type=number]:enabled")) {
    if (!field.validity.valid) refuse(field, field.validationMessage);
    if (field.value) body[field.name] = exactly(field.valueAsNumber, field.value);
  }
  if (fields.thinking.value) body.thinking = { type: fields.thinking.value };
  if (fields.reasoning_effort.value && !fields.reasoning_effort.disabled) {
    body.reasoning_effort = fields.reasoning_effort.value;
  }
  if (fields.stop.value) body.stop = fields.stop.value.split("\n").filter(Boolean);
  if (fields.use_tools.checked) {
    body.tools = [readJson(fields.tools)].flat();
    body.tool_choice = fields.tool_choice.value;
  }
  if (fields.logprobs.checked) {
    Object.assign(body, { logprobs: true, top_logprobs: ALTERNATIVES, logprobs_scope: "answer" });
  }
  return body;
}

export function applyExample({ tools, choices }) {
  fields.use_tools.checked = tools !== undefined;
  fields.n.value = choices ?? "";
  form.dispatchEvent(new Event("input"));
}

/** JavaScript rounds a whole number beyond 53 bits, such as a seed. That one is sent in the digits it was typed in. */
function exactly(value, source) {
  const isRounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source);
  return isRounded ? JSON.rawJSON(BigInt(source)) : value;
}

/** `JSON.parse` that keeps such numbers. `revive` may replace each value. */
export function parseExactly(text, revive = (value) => value) {
  return JSON.parse(text, (_, value, context) => revive(exactly(value, context?.source)));
}

function otherFields() {
  if (!fields.extra.value.trim()) return {};
  const other = readJson(fields.extra);
  if (other?.constructor !== Object) refuse(fields.extra, "Give an object, in braces.");
  const own = OWN_FIELDS.find((name) => name in other);
  if (own) refuse(fields.extra, `Leave out "${own}", which the page sets itself.`);
  return other;
}

function readJson(field) {
  try {
    return parseExactly(field.value);
  } catch (error) {
    return refuse(field, error.message);
  }
}

function refuse(field, reason) {
  if (byId("more").contains(field)) byId("more").open = true;
  // On a narrow screen the form is hidden, and the message must stay in view instead.
  field.focus();
  throw new Error(`${field.labels[0].firstChild.textContent.trim()}: ${reason}`);
}

function followThinkingSwitch() {
  const off = fields.thinking.value === "disabled";
  fields.thinking_token_budget.disabled = fields.reasoning_effort.disabled = off;
}

keepValues(form);
followThinkingSwitch();
form.onchange = followThinkingSwitch;

byId("toggle-settings").onclick = ({ currentTarget: button }) =>
  button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") === "false");
