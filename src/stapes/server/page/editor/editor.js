// The text, its tools and the player, joined by clicks and by the keyboard's shortcuts.
import { $ } from "../dom.js";
import { Doubts } from "./doubts.js";
import { Finder } from "./find.js";
import { startOf, timeAt } from "./paragraph.js";
import { showSpeakerMenu, showSpeakers } from "./speakers.js";
import { TextView } from "./text_view.js";
import { Typing } from "./typing.js";

export class Editor {
  view = new TextView();
  finder = new Finder(this.view);
  #typing = new Typing(this.view);
  #doubts = new Doubts(this.view, (place) => this.#player.seek(this.#timeAt(place)));
  #player;
  #save;

  constructor(player, save) {
    [this.#player, this.#save] = [player, save];
    player.onTime = (time, how) => this.view.markSpoken(time, how);
    this.view.onChange = () => this.#onChange();
    $("undo").onclick = () => this.#typing.undo();
    $("redo").onclick = () => this.#typing.redo();
    $("show-speakers").onclick = () => showSpeakers(this.view.draft);
    $("transcript").onclick = ({ target }) => this.#onClick(target);
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  show(draft, isEditable) {
    this.view.show(draft, isEditable);
    $("tools").hidden = !(isEditable && draft.paragraphs.length);
    if (!draft) this.finder.close();
  }

  #onChange() {
    const { draft } = this.view;
    // They are not disabled, which would take the focus from the one that was just used up.
    $("undo").ariaDisabled = !draft.canUndo;
    $("redo").ariaDisabled = !draft.canRedo;
    this.#doubts.update();
    this.finder.update();
    this.#player.report();
  }

  #onClick(target) {
    const paragraph = target.closest(".paragraph")?.paragraph;
    if (target.closest(".speaker")) showSpeakerMenu(this.view.draft, target.closest(".speaker"), paragraph);
    else if (target.matches(".time")) this.#player.playFrom(startOf(paragraph));
    else if (target.matches(".text") && this.view.cursor) this.#player.seek(this.#timeAt(this.view.cursor));
  }

  #timeAt({ id, from }) {
    return timeAt(this.view.draft.paragraphs[this.view.draft.indexOf(id)], from);
  }

  // The text is a stop for Tab in each paragraph, so this is the quick way past it.
  #goToNextPart() {
    if ($("scroller").contains(document.activeElement)) $("play").focus();
    else if ($("player").contains(document.activeElement)) $($("tools").hidden ? "title" : "undo").focus();
    else if (this.view.draft.paragraphs.length)
      this.view.cursor = { id: this.view.draft.paragraphs[this.view.firstInView].id, from: 0 };
  }

  #onKey(event) {
    if (!this.view.draft || event.isComposing || document.querySelector("dialog[open], :popover-open")) return;
    const action = this.#actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  }

  #actionOf({ key, code, target, shiftKey, ctrlKey, metaKey, altKey }) {
    const player = this.#player;
    const isInField = target.matches("input:not([type=range], [type=checkbox])");
    if (altKey) return null;
    if (!ctrlKey && !metaKey) {
      if (key === "Escape" && $("find").contains(target)) return () => this.finder.close();
      if (key === "Escape" && !isInField) return () => player.toggle();
      if (key === " " && target.matches("body, #scroller, #seek, [contenteditable=false]"))
        return () => player.toggle();
      if (key === "F8") return () => this.#doubts.select(shiftKey ? -1 : 1);
      if (key === "F9") return () => this.#doubts.accept();
      return key === "F6" ? () => this.#goToNextPart() : null;
    }
    const way = ctrlKey && { Comma: -1, Period: 1 }[code];
    if (way) return () => (shiftKey ? player.changeSpeed(way) : player.skip(way));
    if (key === "Enter") return () => player.playFrom(this.view.cursor ? this.#timeAt(this.view.cursor) : player.time);
    // On an Arabic or a Russian keyboard, a shortcut goes by the place of its key.
    const letter = /^[a-z]$/i.test(key) ? key.toLowerCase() : code.replace("Key", "").toLowerCase();
    if (letter === "f" && !shiftKey) return () => this.finder.open();
    if (letter === "s" && !shiftKey) return this.#save;
    if (isInField) return null;
    if (letter === "z") return () => (shiftKey ? this.#typing.redo() : this.#typing.undo());
    return letter === "y" && ctrlKey ? () => this.#typing.redo() : null;
  }
}
