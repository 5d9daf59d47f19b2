// Going through the words that the model was unsure of.
import { $, setText } from "../dom.js";
import { doubtAt, doubtfulPlaces, isDoubtful, withSureWord } from "./paragraph.js";

export class Doubts {
  #view;
  #onPlace;

  // `onPlace` is told each place that is selected.
  constructor(view, onPlace) {
    [this.#view, this.#onPlace] = [view, onPlace];
    $("next-doubt").onclick = () => this.select(1);
    $("accept").onclick = () => this.accept();
    // The cursor must stay in the text, to go on from.
    $("next-doubt").onmousedown = $("accept").onmousedown = (event) => event.preventDefault();
    document.addEventListener("selectionchange", () => ($("accept").hidden = !this.#atCursor()));
  }

  update() {
    const count = this.#view.draft.paragraphs.reduce((sum, { words }) => sum + words.filter(isDoubtful).length, 0);
    setText($("doubts"), `${count.toLocaleString("en")} doubtful`);
    $("next-doubt").ariaDisabled = !count;
    $("accept").hidden = !this.#atCursor();
  }

  // Selects the next one after the cursor, or with a `step` of -1 the one before.
  select(step) {
    const { draft, cursor } = this.#view;
    const here = cursor ? draft.indexOf(cursor.id) : this.#view.firstInView;
    const all = draft.paragraphs.flatMap((paragraph, index) =>
      doubtfulPlaces(paragraph).map((place) => ({ ...place, id: paragraph.id, index })),
    );
    if (step < 0) all.reverse();
    const isAhead = ({ from, to }) => !cursor || (step > 0 ? from >= cursor.to : to <= cursor.from);
    const next =
      all.find((place) => (place.index === here ? isAhead(place) : step * (place.index - here) > 0)) ?? all[0];
    if (!next) return;
    this.#view.cursor = next;
    this.#onPlace(next);
  }

  // Takes the mark off the one at the cursor, and goes on.
  accept() {
    const { draft, cursor } = this.#view;
    const word = this.#atCursor();
    if (!word) return;
    const index = draft.indexOf(cursor.id);
    draft.splice(index, 1, [withSureWord(draft.paragraphs[index], word)], { cursor });
    this.select(1);
  }

  #atCursor() {
    const { draft, cursor, isEditable } = this.#view;
    return isEditable && cursor && doubtAt(draft.paragraphs[draft.indexOf(cursor.id)], cursor.from);
  }
}
