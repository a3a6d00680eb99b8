// Calls to the server. A request is {path, body, key}.

const ROOT = new URL("..", import.meta.url);
/** Linux takes at most 128 KiB in one argument, and a character here is up to 3 bytes. */
const ARGUMENT_LENGTH = 40_000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function info(key) {
  return (await call("info", { headers: authorization(key), signal: AbortSignal.timeout(10_000) })).json();
}

/** Yields the first choice of each chunk, which is one token. */
export async function* generate({ path, body, key }, signal) {
  const headers = { "Content-Type": "application/json", ...authorization(key) };
  const reply = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  for await (const line of lines(reply.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Refusal(chunk.error.message);
    yield chunk.choices[0];
  }
  throw new Refusal("The connection closed before the answer ended.");
}

/** For a POSIX shell. Commands get pasted in public, so the key itself is left out. */
export function curl({ path, body, key }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const json = JSON.stringify(body);
  return [
    `curl -N ${quote(new URL(path, ROOT).href)}`,
    "-H 'Content-Type: application/json'",
    ...(key ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    json.length > ARGUMENT_LENGTH ? `-d @- <<'END'\n${json}\nEND` : `-d ${quote(json)}`,
  ].join(" \\\n  ");
}

function authorization(key) {
  // A header is bytes, one to a character.
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

async function call(path, options) {
  const reply = await fetch(new URL(path, ROOT), options).catch(() => {
    throw new Refusal("The server cannot be reached. Check that it is running.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Refusal("The API key is missing or wrong. Enter it under Settings.", 401);
  // A proxy's errors need not be JSON.
  const error = (await reply.json().catch(() => null))?.error;
  throw new Refusal(error?.message ?? error ?? `The server answered with status ${reply.status}.`, reply.status);
}

/** Ends early if the connection breaks. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop();
    yield* parts;
  }
}
