// The text that is being edited, and its history. A version is { paragraphs, speakers }, and is never changed.
import { endOf, newParagraph, startOf, withText, wordsIn } from "./paragraph.js";

const MAX_HISTORY = 500;
// Typing in one place is undone as one step, up to a pause this long.
const TYPING_PAUSE_MS = 1500;

export const versionOf = ({ paragraphs, speakers }) => ({
  paragraphs: paragraphs.map((each) => newParagraph(each)),
  speakers,
});

export class Draft extends EventTarget {
  duration = Infinity;
  #past = []; // each { version, cursor }
  #future = [];
  #typing = null; // { place, until }

  constructor(version) {
    super();
    this.version = version;
  }

  get paragraphs() {
    return this.version.paragraphs;
  }

  get speakers() {
    return this.version.speakers;
  }

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  indexOf(id) {
    return this.paragraphs.findIndex((paragraph) => paragraph.id === id);
  }

  // `cursor` is where undoing it should go. Changes in a row with the same `typingIn` are one step.
  change(parts, { cursor = null, typingIn = null } = {}) {
    const goesOn = typingIn !== null && this.#typing?.place === typingIn && performance.now() < this.#typing.until;
    if (!goesOn) this.#past = [...this.#past.slice(-MAX_HISTORY), { version: this.version, cursor }];
    this.#typing = { place: typingIn, until: performance.now() + TYPING_PAUSE_MS };
    this.#future = [];
    this.#show({ ...this.version, ...parts });
  }

  splice(index, count, paragraphs, options) {
    this.change({ paragraphs: this.paragraphs.toSpliced(index, count, ...paragraphs) }, options);
  }

  // The paragraph at `index`, as it would be with another text.
  retyped(index, text, base = this.paragraphs[index].base) {
    const [before, after] = [this.paragraphs[index - 1], this.paragraphs[index + 1]];
    const room = { start: before ? endOf(before) : 0, end: after ? startOf(after) : this.duration };
    return withText({ ...this.paragraphs[index], base }, text, room);
  }

  // The words of the paragraph at `index`, with `moved` in a place. Undefined if they were not spoken there.
  wordsWith(index, { from, to }, moved) {
    const { paragraphs } = this;
    const before = wordsIn(paragraphs[index], { from: 0, to: from });
    const after = wordsIn(paragraphs[index], { from: to, to: Infinity });
    const last = before.at(-1) ?? paragraphs.findLast(({ words }, i) => i < index && words.length)?.words.at(-1);
    const next = after[0] ?? paragraphs.find(({ words }, i) => i > index && words.length)?.words[0];
    const isInOrder = (last?.start ?? 0) <= moved[0].start && moved.at(-1).start <= (next?.start ?? Infinity);
    return isInOrder ? [...before, ...moved, ...after] : undefined;
  }

  // These two take the present cursor, and return the one that goes with the version now shown.
  undo(cursor) {
    return this.#travel(this.#past, this.#future, cursor);
  }

  redo(cursor) {
    return this.#travel(this.#future, this.#past, cursor);
  }

  #travel(from, to, cursor) {
    const step = from.pop();
    if (!step) return null;
    to.push({ version: this.version, cursor: step.cursor && (cursor ?? step.cursor) });
    this.#typing = null;
    this.#show(step.version);
    return step.cursor;
  }

  // Takes a version from elsewhere. The history goes, since undoing would take back what was done there.
  adopt(version) {
    [this.#past, this.#future, this.#typing] = [[], [], null];
    this.#show(version);
  }

  #show(version) {
    this.version = version;
    this.dispatchEvent(new Event("change"));
  }
}
