// One answer on the page, as it grows. What the model or the server says only ever becomes text nodes.

/** The least probability of each tint but the strongest, as the legend gives them. */
const TINTS = [0.8, 0.5, 0.2, 0.05];
const ENDINGS = { stop: "finished", length: "cut off at the token limit" };

export function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export class Answer {
  node = document.getElementById("answer").content.firstElementChild.cloneNode(true);
  /** Without the reasoning. */
  text = "";
  tokens = 0;
  #times = { asked: performance.now() };
  #ending = "";
  /** Tokens whose text has not come yet: the server holds back what may begin a stop string or a tag. */
  #held = [];
  /** The logprob of the tokens so far of a character that is incomplete. */
  #begun = 0;
  #tinted = new Map();
  #inspected = null;

  /** `prompt` is shown before the text that continues it. */
  constructor(prompt) {
    if (prompt) this.#part(".text").append(element("span", "given", prompt));
    this.node.ariaBusy = "true";
    this.node.addEventListener("pointerover", ({ target }) => this.#inspect(target));
    this.node.addEventListener("keydown", (event) => this.#step(event));
  }

  /** Takes a chunk's choice, from a chat or a completion. */
  add(choice) {
    this.tokens += 1;
    this.#times.last = performance.now();
    this.#times.first ??= this.#times.last;
    this.#hold(choice.logprobs);
    const [reasoning, text] = [choice.delta?.reasoning_content, choice.delta?.content ?? choice.text];
    if (reasoning) {
      this.#part(".reasoning").hidden = false;
      this.#write(this.#part(".reasoning p"), reasoning);
    }
    if (text) {
      this.text += text;
      this.#write(this.#part(".text"), text);
    }
    this.#ending = ENDINGS[choice.finish_reason] ?? "";
    this.#showFigures();
  }

  fail(message) {
    Object.assign(this.#part(".error"), { textContent: message, hidden: false });
  }

  end(wasStopped) {
    if (wasStopped) this.#ending ||= "stopped";
    this.node.ariaBusy = "false";
    if (this.tokens) this.#showFigures();
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #showFigures() {
    const { asked, first, last } = this.#times;
    const figures = [
      `${Math.round(first - asked)} ms to first token`,
      last > first && `${(((this.tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`,
      `${this.tokens} ${this.tokens === 1 ? "token" : "tokens"}`,
      this.#ending,
    ];
    this.#part(".figures").replaceChildren(...figures.filter(Boolean).map((text) => element("span", "", text)));
  }

  #hold(logprobs) {
    for (const { token, logprob, top } of logprobs ? positions(logprobs) : []) {
      this.#begun += logprob;
      if (!token) continue;
      this.#held.push({ token, rest: token, logprob: this.#begun, top });
      this.#begun = 0;
    }
  }

  /** Gives each piece of the text the tint of the token that it came from. */
  #write(parent, text) {
    const held = this.#held.map(({ rest }) => rest).join("");
    // What comes before the text is a tag or whitespace that the server dropped.
    const start = held.startsWith(text) ? 0 : held.lastIndexOf(text);
    if (start < 0) return parent.append(text);
    this.#take(start);
    for (const [piece, token] of this.#take(text.length)) {
      const span = parent.appendChild(element("span", "", piece));
      span.dataset.doubt = TINTS.filter((least) => Math.exp(token.logprob) < least).length;
      this.#tinted.set(span, token);
    }
    this.node.tabIndex = 0;
    this.#part(".odds").hidden = false;
  }

  #take(length) {
    const pieces = [];
    while (length > 0) {
      const token = this.#held[0];
      const piece = token.rest.slice(0, length);
      token.rest = token.rest.slice(length);
      if (!token.rest) this.#held.shift();
      length -= piece.length;
      pieces.push([piece, token]);
    }
    return pieces;
  }

  #step(event) {
    const stride = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!stride || event.altKey || event.shiftKey || !this.#tinted.size) return;
    event.preventDefault();
    const spans = [...this.#tinted.keys()];
    this.#inspect(spans[Math.max(0, spans.indexOf(this.#inspected) + stride)]);
  }

  #inspect(span) {
    if (!this.#tinted.has(span)) return;
    this.#inspected?.classList.remove("inspected");
    (this.#inspected = span).classList.add("inspected");
    const { token, logprob, top } = this.#tinted.get(span);
    const odds = (text, logprob) => `${JSON.stringify(text)} ${(100 * Math.exp(logprob)).toFixed(1)}%`;
    const others = top.filter(([text]) => text !== token).map((other) => element("span", "", odds(...other)));
    const chosen = element("strong", "", `${odds(token, logprob)}, logprob ${logprob.toFixed(2)}`);
    this.#part(".odds").replaceChildren(chosen, ...others);
  }
}

/** Chats and completions give logprobs in different shapes. */
function positions({ content, tokens, token_logprobs, top_logprobs }) {
  if (content) {
    const pairs = (top) => top.map(({ token, logprob }) => [token, logprob]);
    return content.map(({ token, logprob, top_logprobs }) => ({ token, logprob, top: pairs(top_logprobs) }));
  }
  // An object lists keys that are numbers first, whatever order they came in.
  const pairs = (top) => Object.entries(top).sort(([, one], [, other]) => other - one);
  return tokens.map((token, at) => ({ token, logprob: token_logprobs[at], top: pairs(top_logprobs[at]) }));
}
