// A list of any length, of which only the rows near the screen exist as elements.
import { setChildren } from "../dom.js";

const MARGIN_PIXELS = 600; // beyond each edge of the screen
// For the height of a row that has not been shown yet.
const GUESS = { linePixels: 29, characterPixels: 8.2, gapPixels: 22, marginPixels: 130 };
// Measuring rows moves others into view or out of it. It settles in a pass or two.
const MAX_PASSES = 5;

export class Rows {
  nodes = new Map(); // by id, in order
  #scroller;
  #list;
  #hooks;
  #items = []; // each has an id and a text
  #heights = new Map(); // by id
  #tops = [0];
  #width = 0;

  // `hooks.fill(node, item)` brings a node from `hooks.create()` up to date. `hooks.onLayout()` follows.
  constructor(scroller, list, hooks) {
    [this.#scroller, this.#list, this.#hooks] = [scroller, list, hooks];
    scroller.addEventListener("scroll", () => this.#layOut(), { passive: true });
    new ResizeObserver(() => requestAnimationFrame(() => this.#layOut())).observe(scroller);
  }

  get #viewTop() {
    return this.#scroller.scrollTop - this.#list.offsetTop;
  }

  // The index of the first row that is in view.
  get firstInView() {
    return this.#indexAt(this.#viewTop);
  }

  clear() {
    this.#heights.clear();
    this.show([]);
    this.#scroller.scrollTop = 0;
  }

  show(items) {
    const anchor = this.#anchor();
    const id = this.#items[anchor.index]?.id;
    const moved = items.findIndex((item) => item.id === id);
    this.#items = items;
    this.#layOut({ ...anchor, index: moved < 0 ? Math.min(anchor.index, items.length) : moved });
  }

  // Gives a row's node, and scrolls to it only if it has none yet.
  nodeAt(index) {
    const { id } = this.#items[index];
    if (!this.nodes.has(id)) this.#layOut({ index, offset: -this.#scroller.clientHeight / 3 });
    return this.nodes.get(id);
  }

  #anchor() {
    const index = this.firstInView;
    return { index, offset: this.#viewTop - this.#tops[index] };
  }

  #indexAt(y) {
    return Math.max(
      Math.min(
        this.#tops.findLastIndex((top) => top <= y),
        this.#items.length - 1,
      ),
      0,
    );
  }

  // The anchor's row keeps its place on screen, whatever becomes of the heights above it.
  #layOut(anchor = this.#anchor()) {
    const width = this.#list.clientWidth;
    if (width !== this.#width) this.#heights.clear();
    this.#width = width;
    for (let pass = 0; pass < MAX_PASSES; pass++) {
      this.#stack();
      const top = this.#tops[anchor.index] + anchor.offset;
      this.#mount(top);
      if (!this.#measure()) break;
    }
    this.#stack();
    this.#list.style.height = `${this.#tops.at(-1)}px`;
    for (const node of this.nodes.values()) node.style.top = `${this.#tops[node.index]}px`;
    // Setting it without need would end a smooth scroll.
    const drift = this.#tops[anchor.index] + anchor.offset - this.#viewTop;
    if (Math.abs(drift) >= 1) this.#scroller.scrollTop += drift;
    this.#hooks.onLayout();
  }

  #stack() {
    const perLine = Math.max(this.#width - GUESS.marginPixels, 200) / GUESS.characterPixels;
    const guess = ({ text }) => GUESS.gapPixels + GUESS.linePixels * Math.ceil(text.length / perLine || 1);
    let top = 0;
    this.#tops = [0, ...this.#items.map((item) => (top += this.#heights.get(item.id) ?? guess(item)))];
  }

  #mount(top) {
    const { clientHeight } = this.#scroller;
    // The view cannot go past the end, so there it shows earlier rows.
    const first = this.#indexAt(Math.min(top, this.#tops.at(-1) - clientHeight) - MARGIN_PIXELS);
    const last = this.#indexAt(Math.max(top, 0) + clientHeight + MARGIN_PIXELS);
    const focused = [...this.nodes].find(([, node]) => node.contains(document.activeElement))?.[0];
    const nodes = new Map();
    this.#items.forEach((item, index) => {
      if ((index < first || index > last) && item.id !== focused) return;
      const node = Object.assign(this.nodes.get(item.id) ?? this.#hooks.create(), { index });
      this.#hooks.fill(node, item);
      nodes.set(item.id, node);
    });
    this.nodes = nodes;
    setChildren(this.#list, [...nodes.values()]);
  }

  // Returns whether any height was new.
  #measure() {
    const changed = [...this.nodes].filter(
      ([id, node]) => node.offsetHeight && node.offsetHeight !== this.#heights.get(id),
    );
    for (const [id, node] of changed) this.#heights.set(id, node.offsetHeight);
    return changed.length > 0;
  }
}
