// The text: growing while it arrives, and then as turns whose words can be played.

// A new paragraph begins at a pause this long, or at the first segment after this much text.
const PAUSE_SECONDS = 2;
const LONG_TURN_CHARACTERS = 400;
// Speakers' colours are the golden angle apart, so that any number of them differ.
const FIRST_HUE_DEGREES = 172;
const HUE_STEP_DEGREES = 137;
// A word is marked from just before its start, since a seek may land early, until a little after its end,
// so that the mark does not flicker between words.
const MARK_EARLY_SECONDS = 0.01;
const MARK_LATE_SECONDS = 0.3;
// How many words each key moves the focus.
const STEPS = { ArrowLeft: -1, ArrowUp: -10, ArrowRight: 1, ArrowDown: 10, Home: -Infinity, End: Infinity };

export function clock(seconds) {
  return new Date(seconds * 1000).toISOString().slice(seconds < 3600 ? 14 : 11, 19);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children); // Strings become text, never markup.
  return made;
}

export class TranscriptView {
  onUnplayable = () => {};
  #root;
  #player;
  #tail;
  #turns = [];
  #words = []; // { node, start, end }
  #marked = null;

  constructor(root, player) {
    this.#root = root;
    this.#player = player;
    root.onclick = ({ target }) => this.#play(this.#indexOf(target));
    root.onkeydown = (event) => this.#onKey(event);
    player.ontimeupdate = () => this.#mark(player.currentTime);
  }

  get isEmpty() {
    return !this.#root.textContent;
  }

  begin() {
    this.#words = [];
    this.#tail = element("span", "tail");
    this.#root.replaceChildren(Object.assign(element("p", "", this.#tail), { dir: "auto" }));
  }

  append(text) {
    this.#tail.before(text);
  }

  setTail(text) {
    this.#tail.textContent = text;
  }

  finish(segments) {
    this.#turns = turnsOf(segments);
    this.#root.replaceChildren(...this.#turns.map((turn) => this.#turnNode(turn)));
    if (this.#words.length) this.#words[0].node.tabIndex = 0;
  }

  plainText() {
    return this.#turns.map(({ name, text }) => `${name ? `${name}: ` : ""}${text.trim()}\n`).join("");
  }

  #turnNode({ speaker, name, text, words }) {
    const margin = element("div", "margin", clock(words[0].start));
    if (name) {
      margin.prepend(element("span", "speaker", name));
      margin.style.setProperty("--hue", FIRST_HUE_DEGREES + HUE_STEP_DEGREES * speaker);
    }
    const paragraph = Object.assign(element("p", ""), { dir: "auto" });
    let written = 0;
    for (const { word, start, end } of words) {
      // Only the text knows whether a space stands between two words.
      const at = Math.max(text.indexOf(word, written), written);
      const node = Object.assign(element("span", "word", word), { role: "button", tabIndex: -1 });
      paragraph.append(written ? text.slice(written, at) : "", node);
      written = at + word.length;
      this.#words.push({ node, start, end });
    }
    return element("div", "turn", margin, paragraph);
  }

  #indexOf(node) {
    return this.#words.findIndex((word) => word.node === node);
  }

  #onKey(event) {
    const index = this.#indexOf(event.target);
    if (event.key in STEPS) {
      this.#focus(Math.max(0, Math.min(index + STEPS[event.key], this.#words.length - 1)));
    } else if (event.key === " " && !this.#player.paused) {
      this.#player.pause();
    } else if (event.key === "Enter" || event.key === " ") {
      this.#play(index);
    } else {
      return;
    }
    event.preventDefault();
  }

  // Just one word is a stop for Tab, or it would take a press for each to get past the text.
  #focus(index) {
    this.#root.querySelector('[tabindex="0"]').tabIndex = -1;
    this.#words[index].node.tabIndex = 0;
    this.#words[index].node.focus();
  }

  #play(index) {
    if (index < 0) return;
    this.#focus(index);
    this.#player.currentTime = this.#words[index].start;
    this.#player.play().catch((error) => error.name === "NotSupportedError" && this.onUnplayable());
  }

  #mark(time) {
    this.#marked?.removeAttribute("aria-current");
    const isCurrent = ({ start, end }) => start <= time + MARK_EARLY_SECONDS && time < end + MARK_LATE_SECONDS;
    this.#marked = this.#words.findLast(isCurrent)?.node;
    this.#marked?.setAttribute("aria-current", "true");
  }
}

function turnsOf(segments) {
  const turns = [];
  for (const { speaker: label, start, text, words } of segments) {
    const speaker = label ? Number(label.slice("SPK".length)) : null;
    const last = turns.at(-1);
    const goesOn = last?.speaker === speaker && start - last.words.at(-1).end < PAUSE_SECONDS;
    if (goesOn && last.text.length < LONG_TURN_CHARACTERS) {
      last.text += text;
      last.words.push(...words);
    } else {
      const name = label && `Speaker ${String.fromCharCode(65 + speaker)}`;
      turns.push({ speaker, name, text, words: [...words] });
    }
  }
  return turns;
}
