// A program that knows nothing of the trainer. Run it with the flow `command`, after `npm install openai`.
const { readFileSync } = require("node:fs");
const OpenAI = require("openai");

new OpenAI().responses
  .create({ model: "gpt-5", input: readFileSync(0, "utf8") })
  .then((response) => console.log(response.output_text));
