// Find and replace.
import { $, setText, toast } from "../dom.js";
import { counted } from "../wording.js";
import { plain } from "./paragraph.js";
import { UNSPACED } from "./timing.js";

const LETTER = `(?![${UNSPACED}])[\\p{L}\\p{N}\\p{M}]`;

export class Finder {
  #view;
  #places = []; // each { id, index, from, to }
  #current = null;

  constructor(view) {
    this.#view = view;
    for (const id of ["find-text", "match-case", "whole-words"]) $(id).oninput = () => this.#search();
    $("show-find").onclick = () => (this.isOpen ? this.close() : this.open());
    $("hide-find").onclick = () => this.close();
    $("find-next").onclick = () => this.#step(1);
    $("find-previous").onclick = () => this.#step(-1);
    $("replace").onclick = () => this.#replaceOne();
    $("replace-all").onclick = () => this.#replaceAll();
    const isEnter = (event) => event.key === "Enter" && !event.isComposing;
    $("find-text").onkeydown = (event) => void (isEnter(event) && this.#step(event.shiftKey ? -1 : 1));
    $("replace-text").onkeydown = (event) => void (isEnter(event) && this.#replaceOne());
  }

  get isOpen() {
    return !$("find").hidden;
  }

  open() {
    const selected = this.#view.cursor && getSelection().toString().trim();
    this.showFor(selected || $("find-text").value);
    $("find-text").select();
    $("find-text").focus();
  }

  showFor(text) {
    $("find").hidden = false;
    $("find-text").value = text;
    this.#search();
  }

  get hasMatches() {
    return this.#places.length > 0;
  }

  close() {
    const hadFocus = $("find").contains(document.activeElement);
    const place = this.#current;
    $("find").hidden = true;
    this.update();
    if (hadFocus && place) this.#view.cursor = place;
    else if (hadFocus) $("scroller").focus();
  }

  // Searches again after the text has changed. The current match is the first from `since` on.
  update(since = this.#current) {
    const pattern = this.isOpen && this.#view.draft && this.#pattern();
    if (!pattern && !this.#places.length) return this.#choose(null);
    this.#places = !pattern
      ? []
      : this.#view.draft.paragraphs.flatMap(({ id, text }, index) =>
          [...text.matchAll(pattern)].map((match) => ({
            id,
            index,
            from: match.index,
            to: match.index + match[0].length,
          })),
        );
    const { index, from } = since ?? { index: this.#view.firstInView, from: 0 };
    this.#choose(
      this.#places.find((place) => place.index > index || (place.index === index && place.from >= from)) ??
        this.#places[0],
    );
  }

  #pattern() {
    const text = $("find-text").value;
    if (!text) return null;
    // A keyboard's apostrophe and space also find the typographic ones.
    const source = text
      .replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")
      .replace(/['’]/g, "['’]")
      .replace(/\s/g, "\\s");
    const whole = $("whole-words").checked ? `(?<!${LETTER})${source}(?!${LETTER})` : source;
    return new RegExp(whole, $("match-case").checked ? "gu" : "giu");
  }

  #search(since) {
    this.update(since);
    if (this.#current) this.#view.reveal(this.#current);
  }

  #choose(place) {
    this.#current = place ?? null;
    const count = place
      ? `${this.#places.indexOf(place) + 1} of ${this.#places.length.toLocaleString("en")}`
      : "No matches";
    setText($("find-count"), $("find-text").value ? count : "");
    $("replacing").hidden = !this.#view.isEditable;
    this.#view.markFound(this.#places, this.#current);
  }

  #step(step) {
    if (!this.#current) return;
    this.#choose(this.#places.at((this.#places.indexOf(this.#current) + step) % this.#places.length));
    this.#view.reveal(this.#current);
  }

  #replace(places) {
    const { draft } = this.#view;
    const replacement = plain($("replace-text").value);
    const paragraphs = [...draft.paragraphs];
    for (const [index, own] of Map.groupBy(places, (place) => place.index)) {
      const text = own.reduceRight((text, place) => replaced(text, place, replacement), paragraphs[index].text);
      paragraphs[index] = draft.retyped(index, text);
    }
    draft.change({ paragraphs }, { cursor: this.#current });
    return replacement;
  }

  #replaceOne() {
    const place = this.#current;
    if (place) this.#search({ index: place.index, from: place.from + this.#replace([place]).length });
  }

  #replaceAll() {
    const places = this.#places;
    if (!places.length) return;
    this.#replace(places);
    toast(`Replaced ${counted(places.length, "match", "matches")}.`);
  }
}

// A word that is replaced by nothing takes one of its spaces along.
function replaced(text, { from, to }, replacement) {
  const leavesGap = !replacement && (from === 0 || text[from - 1] === " ") && text[to] === " ";
  return text.slice(0, from) + replacement + text.slice(to + Number(leavesGap));
}
