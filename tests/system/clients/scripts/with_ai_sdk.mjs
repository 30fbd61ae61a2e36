// A tool loop on each protocol, whole and streamed. Prints a JSON line for each.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, name, prompt, toolResult] = process.argv.slice(2);
const access = { baseURL: `${url}/v1`, apiKey: "none" };
const models = {
  chat: createOpenAICompatible({ name: "prefrontal", ...access })(name),
  responses: createOpenAI(access).responses(name),
  messages: createAnthropic(access)(name),
};

async function loop(model, stream) {
  const levels = [];
  const dim = tool({
    description: "Dim the lamps.",
    inputSchema: z.object({ level: z.number().int() }),
    execute: async ({ level }) => {
      levels.push(level);
      return toolResult;
    },
  });
  const result = await (stream ? streamText : generateText)({
    model,
    system: "Mind the lamps.",
    prompt,
    tools: { dim },
    stopWhen: stepCountIs(2),
    providerOptions: { openai: { store: false, forceReasoning: true, reasoningSummary: "detailed" } },
  });
  return { text: await result.text, reasoning: (await result.reasoningText) ?? null, levels };
}

for (const [protocol, model] of Object.entries(models)) {
  for (const stream of [false, true]) {
    console.log(JSON.stringify({ protocol, stream, ...(await loop(model, stream)) }));
  }
}
