// Naming speakers, merging them, and giving a paragraph to another.
import { $, ask, element, showMenu } from "../dom.js";
import { clock } from "../wording.js";
import { endOf, plain, speakerName, startOf } from "./paragraph.js";
import { colourOf } from "./text_view.js";

const numbersIn = (draft) => [...new Set(draft.paragraphs.map(({ speaker }) => speaker ?? 0))].sort((a, b) => a - b);

function reassign(draft, isChosen, speaker, cursor) {
  const paragraphs = draft.paragraphs.map((each) =>
    isChosen(each) && each.speaker !== speaker ? { ...each, speaker } : each,
  );
  draft.change(
    { paragraphs, speakers: withName(draft.speakers, speaker, speakerName(draft.speakers, speaker)) },
    { cursor },
  );
}

function withName(speakers, number, name) {
  return Array.from({ length: Math.max(speakers.length, number + 1) }, (_, i) =>
    i === number ? name : (speakers[i] ?? ""),
  );
}

export function showSpeakerMenu(draft, button, { id, speaker }) {
  const numbers = numbersIn(draft);
  const assign = (number) => reassign(draft, (each) => each.id === id, number, { id, from: 0 });
  const choices = numbers.map((number) => ({
    label: speakerName(draft.speakers, number),
    isChecked: number === speaker,
    run: () => number === speaker || assign(number),
  }));
  function addSpeaker() {
    const number = Math.max(draft.speakers.length, numbers.at(-1) + 1);
    assign(number);
    showSpeakers(draft, number);
  }
  const rename = { label: "Rename or merge…", run: () => showSpeakers(draft, speaker) };
  showMenu(button, [...choices, null, { label: "New speaker…", run: addSpeaker }, rename]);
}

export function showSpeakers(draft, chosen) {
  fillRows(draft);
  ask($("speakers"));
  const field = $(`speaker-${chosen}`) ?? $("speaker-rows").querySelector("input");
  field?.focus();
  field?.select();
}

function fillRows(draft) {
  if (draft.paragraphs.some(({ speaker }) => speaker !== null)) {
    $("speaker-rows").replaceChildren(...numbersIn(draft).map((number) => rowOf(draft, number)));
    return;
  }
  const add = element("button", { type: "button" }, "Add speakers");
  add.onclick = () => {
    reassign(draft, () => true, 0);
    fillRows(draft);
    $("speaker-0").select();
    $("speaker-0").focus();
  };
  const explanation = "This transcript has no speakers. To add them by hand, begin with one for all of it.";
  $("speaker-rows").replaceChildren(element("p", {}, explanation), add);
}

function rowOf(draft, number) {
  const name = speakerName(draft.speakers, number);
  const field = element("input", {
    id: `speaker-${number}`,
    value: name,
    maxLength: 100,
    dir: "auto",
    autocomplete: "off",
  });
  field.ariaLabel = `Name of ${name}`;
  field.oninput = () => {
    const typed = plain(field.value).trim().replace(/\s+/g, " ") || name;
    draft.change({ speakers: withName(draft.speakers, number, typed) }, { typingIn: field.id });
    for (const option of $("speaker-rows").querySelectorAll(`option[value="${number}"]`)) option.textContent = typed;
  };

  const others = numbersIn(draft).filter((other) => other !== number);
  const options = others.map((other) => element("option", { value: other }, speakerName(draft.speakers, other)));
  const target = element(
    "select",
    { ariaLabel: `Merge ${name} into`, hidden: !others.length },
    element("option", { value: "" }, "Merge into…"),
    ...options,
  );
  // A button confirms it, since arrow keys choose each option that they pass.
  const merge = element("button", { type: "button", hidden: true }, "Merge");
  target.onchange = () => (merge.hidden = !target.value);
  merge.onclick = () => {
    reassign(draft, ({ speaker }) => speaker === number, Number(target.value));
    fillRows(draft);
    $(`speaker-${target.value}`).focus();
  };

  const seconds = draft.paragraphs.reduce(
    (sum, each) => sum + (each.speaker === number ? endOf(each) - startOf(each) : 0),
    0,
  );
  const time = element("span", { className: "clock", title: "Time spoken" }, clock(Math.max(seconds, 0)));
  const row = element("div", { className: "speaker-row" }, field, time, target, merge);
  row.style.setProperty("--speaker", colourOf(number));
  return row;
}
