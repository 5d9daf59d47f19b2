// The paragraphs on screen, with their marks and the cursor. A place is { id, from, to } in a paragraph's text.
import { $, element, setText } from "../dom.js";
import { clock, directionOf } from "../wording.js";
import { doubtfulPlaces, placedWords, speakerName, startOf } from "./paragraph.js";
import { boxOf, mark, rangeOf, select, selectionIn } from "./ranges.js";
import { Rows } from "./rows.js";

// A word is marked from just before its start, since a seek may land early, until a little after its end,
// so that the mark does not flicker between words.
const MARK_EARLY_SECONDS = 0.01;
const MARK_LATE_SECONDS = 0.5;
const EDGE_PIXELS = 24;
// The text does not scroll along with the sound for this long after a key or a click in it.
const HANDS_ON_MS = 4000;
const NUM_COLOURS = 8;

export const colourOf = (speaker) => `var(--speaker-${speaker % NUM_COLOURS})`;

export class TextView {
  draft = null;
  isEditable = false;
  onChange = () => {};
  #rows;
  #found = { byId: new Map(), current: null };
  #spoken = null;
  #handsOnUntil = 0;
  #listening = new AbortController();

  constructor() {
    const hooks = {
      create: newRow,
      fill: (node, paragraph) => this.#fill(node, paragraph),
      onLayout: () => this.#markAll(),
    };
    this.#rows = new Rows($("scroller"), $("transcript"), hooks);
    for (const type of ["beforeinput", "pointerdown", "keyup"]) {
      $("transcript").addEventListener(type, () => (this.#handsOnUntil = performance.now() + HANDS_ON_MS));
    }
  }

  show(draft, isEditable) {
    Object.assign(this, { draft, isEditable });
    this.#listening.abort();
    this.#listening = new AbortController();
    draft?.addEventListener("change", () => this.#render(), { signal: this.#listening.signal });
    this.#spoken = null;
    if (draft) this.#render();
    else this.#rows.clear();
  }

  #render() {
    $("transcript").classList.toggle(
      "without-speakers",
      this.draft.paragraphs.every(({ speaker }) => speaker === null),
    );
    this.#rows.show(this.draft.paragraphs);
    this.onChange();
  }

  #fill(node, paragraph) {
    const name = paragraph.speaker === null ? "" : speakerName(this.draft.speakers, paragraph.speaker);
    if (node.paragraph === paragraph && node.name === name && node.isEditable === this.isEditable) return;
    Object.assign(node, { paragraph, name, isEditable: this.isEditable });
    const [speaker, time] = node.firstChild.children;
    setText(speaker.firstChild, name);
    Object.assign(speaker, { hidden: !name, disabled: !this.isEditable, title: name });
    node.style.setProperty("--speaker", colourOf(paragraph.speaker ?? 0));
    setText(time, clock(startOf(paragraph)));
    time.ariaLabel = `Play from ${time.textContent}`;
    setText(node.field, paragraph.text);
    node.field.contentEditable = this.isEditable ? "plaintext-only" : "false";
    Object.assign(node.field, { ariaLabel: `Text at ${time.textContent}`, ariaReadOnly: !this.isEditable });
    node.field.dir = directionOf(paragraph.text) ?? "";
  }

  get firstInView() {
    return this.#rows.firstInView;
  }

  // The selection as a place, if it is in the text.
  get cursor() {
    for (const [id, { field }] of this.#rows.nodes) {
      const selected = selectionIn(field);
      if (selected) return { id, ...selected };
    }
    return null;
  }

  set cursor(place) {
    const field = this.reveal(place);
    field?.focus({ preventScroll: true });
    if (field) select(field, place);
  }

  // Scrolls until the place is in view, and returns its field.
  reveal(place) {
    const index = this.draft.indexOf(place.id);
    if (index < 0) return null;
    const { field } = this.#rows.nodeAt(index);
    if (!this.#isInView(place, EDGE_PIXELS)) {
      const view = $("scroller").getBoundingClientRect();
      $("scroller").scrollTop += boxOf(field, place).top - view.top - view.height / 3;
    }
    return field;
  }

  #isInView(place, edge) {
    const node = this.#rows.nodes.get(place.id);
    if (!node) return false;
    const [box, view] = [boxOf(node.field, place), $("scroller").getBoundingClientRect()];
    return box.top >= view.top && box.bottom <= view.bottom - edge;
  }

  markFound(places, current) {
    this.#found = { byId: Map.groupBy(places, ({ id }) => id), current };
    this.#markAll();
  }

  // The text follows the sound unless the user has scrolled away or is at work in it. `isJump` brings it back.
  markSpoken(time, { isPlaying, isJump }) {
    const paragraph = this.draft?.paragraphs.findLast(
      (each) => each.words.length && startOf(each) <= time + MARK_EARLY_SECONDS,
    );
    const placed = paragraph && placedWords(paragraph).findLast(({ word }) => word.start <= time + MARK_EARLY_SECONDS);
    const earlier = this.#spoken;
    const isHeard = Boolean(placed) && time < placed.word.end + MARK_LATE_SECONDS && (isPlaying || time > 0);
    const place = placed ? { id: paragraph.id, from: placed.from, to: placed.to, isHeard } : null;
    if (!isJump && JSON.stringify(place) === JSON.stringify(earlier)) return;
    this.#spoken = place;
    const follows = isPlaying && performance.now() > this.#handsOnUntil && earlier && this.#isInView(earlier, 0);
    if (place && (isJump || follows)) this.reveal(place);
    else if (isJump && this.draft?.paragraphs.length) this.reveal({ id: this.draft.paragraphs[0].id, from: 0 });
    this.#markSpoken();
  }

  #ranges(placesOf) {
    return [...this.#rows.nodes.values()].flatMap((node) =>
      placesOf(node.paragraph).map((place) => rangeOf(node.field, place)),
    );
  }

  #markSpoken() {
    mark(
      "spoken",
      this.#ranges(({ id }) => (this.#spoken?.id === id && this.#spoken.isHeard ? [this.#spoken] : [])),
    );
  }

  #markAll() {
    const { byId, current } = this.#found;
    mark("doubtful", this.#ranges(doubtfulPlaces));
    mark(
      "found",
      this.#ranges(({ id }) => (byId.get(id) ?? []).filter((place) => place !== current)),
    );
    mark(
      "current",
      this.#ranges(({ id }) => (current?.id === id ? [current] : [])),
    );
    this.#markSpoken();
  }
}

function newRow() {
  const speaker = element("button", { className: "speaker", ariaHasPopup: "menu" }, element("bdi"));
  const time = element("button", { className: "time", tabIndex: -1 });
  const field = element("p", {
    className: "text",
    role: "textbox",
    ariaMultiLine: true,
    spellcheck: false,
    tabIndex: 0,
  });
  return element(
    "div",
    { className: "paragraph", field },
    element("div", { className: "margin" }, speaker, time),
    field,
  );
}
