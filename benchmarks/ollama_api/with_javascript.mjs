// Use this server through Ollama's package for JavaScript.
import assert from "node:assert/strict";
import { Ollama } from "ollama";

const [model, embedder] = process.argv.slice(2);
const ollama = new Ollama({ host: process.env.OLLAMA_HOST });
const prompt = "What is the capital of France?";
const messages = [{ role: "user", content: prompt }];
// The answers are bounded and seeded, so that a stream can be compared with a whole answer.
const options = { num_predict: 48, seed: 1 };

const whole = await ollama.chat({ model, messages, options });
let streamed = "";
for await (const part of await ollama.chat({ model, messages, options, stream: true })) {
  streamed += part.message.content;
}
assert.equal(streamed, whole.message.content);

const first = await ollama.generate({ model, prompt, options });
assert.equal(first.response, streamed);
const next = await ollama.generate({ model, prompt: "Why?", context: first.context, options });
assert.deepEqual(next.context.slice(0, first.context.length), first.context);

const format = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"] };
const structured = await ollama.chat({ model, messages, format, options });
assert.equal(JSON.parse(structured.message.content).city, "Paris");

const { embeddings } = await ollama.embed({ model: embedder, input: ["a", "b"] });
const { embedding } = await ollama.embeddings({ model: embedder, prompt: "a" });
assert.deepEqual([embeddings.length, embeddings[0].length], [2, embedding.length]);

for (const { models } of [await ollama.list(), await ollama.ps()]) {
  assert(models.some(({ name }) => name === `${model}:latest`));
}
assert((await ollama.show({ model })).capabilities.includes("tools"));
await assert.rejects(ollama.chat({ model: "absent", messages }), { status_code: 404 });
await assert.rejects(ollama.pull({ model: "llama3.2" }), /Pull hf\.co/);
console.log(`JavaScript: ${JSON.stringify(streamed)}`);
