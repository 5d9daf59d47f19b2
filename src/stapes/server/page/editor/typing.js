// Typing in the paragraphs, and moving between them as if they were one text.
import { $ } from "../dom.js";
import { halves, joined, plain, wordsIn } from "./paragraph.js";
import { boxOf, selectionIn } from "./ranges.js";

export class Typing {
  #view;
  #cursorBefore = null; // of the change that the browser is making
  #cut = []; // the words that were last cut, which bring their times to where they are pasted

  constructor(view) {
    this.#view = view;
    const inText = (handle) => (event) => event.target.matches(".text") && handle(event, event.target.parentNode.index);
    $("transcript").addEventListener(
      "beforeinput",
      inText((event, index) => this.#beforeInput(event, index)),
    );
    $("transcript").addEventListener(
      "input",
      inText((event, index) => this.#onInput(event.target, index)),
    );
    $("transcript").addEventListener(
      "keydown",
      inText((event, index) => this.#onKey(event, index)),
    );
  }

  get #draft() {
    return this.#view.draft;
  }

  undo() {
    this.#travel("undo");
  }

  redo() {
    this.#travel("redo");
  }

  #travel(way) {
    if (!this.#view.isEditable) return;
    const isInText = $("transcript").contains(document.activeElement);
    const present = this.#view.cursor;
    const cursor = this.#draft[way](present);
    if (cursor && !isInText) this.#view.reveal(cursor);
    else if (isInText && (cursor ?? present)) this.#view.cursor = cursor ?? present;
  }

  #beforeInput(event, index) {
    const { inputType: type } = event;
    const cursor = (this.#cursorBefore = this.#view.cursor);
    const inserted = event.data ?? event.dataTransfer?.getData("text/plain") ?? "";
    if (cursor && type === "deleteByCut") this.#cut = wordsIn(this.#draft.paragraphs[index], cursor);
    const base = cursor && type === "insertFromPaste" ? this.#baseWithCut(index, cursor, inserted) : undefined;
    if (type === "historyUndo") this.undo();
    else if (type === "historyRedo") this.redo();
    else if (cursor && (type === "insertParagraph" || type === "insertLineBreak")) this.#split(index, cursor);
    else if (cursor && event.cancelable && (base || inserted !== plain(inserted)))
      this.#insert(index, cursor, inserted, base);
    else if (!(type === "deleteContentBackward" && cursor?.to === 0 && this.#join(index - 1))) return;
    event.preventDefault();
  }

  #onInput(field, index) {
    const cursor = this.#view.cursor;
    const typed = field.textContent;
    const text = typed === "\n" ? "" : plain(typed); // A browser may leave a line end in a field that was emptied.
    const paragraph = this.#draft.retyped(index, text);
    this.#draft.splice(index, 1, [paragraph], { cursor: this.#cursorBefore, typingIn: paragraph.id });
    if (text !== typed && cursor) this.#view.cursor = cursor;
  }

  #baseWithCut(index, cursor, pasted) {
    const text = this.#cut.map(({ word }) => word).join("");
    return text && text.trim() === pasted.trim() ? this.#draft.wordsWith(index, cursor, this.#cut) : undefined;
  }

  // A browser would make elements of any line ends, and the words on either side would run together.
  #insert(index, cursor, lines, base) {
    const { text } = this.#draft.paragraphs[index];
    const before = text.slice(0, cursor.from) + plain(lines).replace(/ +/g, " ");
    this.#draft.splice(index, 1, [this.#draft.retyped(index, before + text.slice(cursor.to), base)], { cursor });
    this.#view.cursor = { id: cursor.id, from: before.length };
  }

  #split(index, cursor) {
    const [first, second] = halves(this.#draft.paragraphs[index], cursor.from);
    this.#draft.splice(index, 1, [first, second], { cursor });
    this.#view.cursor = { id: second.id, from: 0 };
  }

  // Joins the paragraph at `index` and the next, if there are both.
  #join(index) {
    const [first, second] = [this.#draft.paragraphs[index], this.#draft.paragraphs[index + 1]];
    if (!first || !second) return false;
    const whole = joined(first, second);
    this.#draft.splice(index, 2, [whole], { cursor: this.#view.cursor });
    this.#view.cursor = { id: whole.id, from: whole.text.length - second.text.trim().length };
    return true;
  }

  #onKey(event, index) {
    const { key, target: field } = event;
    const selected = selectionIn(field);
    if (!this.#view.isEditable || !selected || event.isComposing || event.shiftKey || event.altKey) return;
    const { paragraphs } = this.#draft;
    const { length } = paragraphs[index].text;
    const [isAtStart, isAtEnd] = [selected.to === 0, selected.from === length];
    const isOnLineOf = (from) => Math.abs(boxOf(field, selected).top - boxOf(field, { from }).top) < 4;
    const [back, onward] =
      getComputedStyle(field).direction === "rtl" ? ["ArrowRight", "ArrowLeft"] : ["ArrowLeft", "ArrowRight"];
    const toStart = (paragraph) => paragraph && (this.#view.cursor = { id: paragraph.id, from: 0 });
    const toEnd = (paragraph) => paragraph && (this.#view.cursor = { id: paragraph.id, from: paragraph.text.length });
    let isHandled = false;
    if (event.ctrlKey && key === "Home") isHandled = toStart(paragraphs[0]);
    else if (event.ctrlKey && key === "End") isHandled = toEnd(paragraphs.at(-1));
    else if (key === "Backspace" && isAtStart) isHandled = this.#join(index - 1);
    else if (key === "Delete" && isAtEnd) isHandled = this.#join(index);
    else if ((key === back && isAtStart) || (key === "ArrowUp" && isOnLineOf(0)))
      isHandled = toEnd(paragraphs[index - 1]);
    else if ((key === onward && isAtEnd) || (key === "ArrowDown" && isOnLineOf(length)))
      isHandled = toStart(paragraphs[index + 1]);
    if (isHandled) event.preventDefault();
  }
}
