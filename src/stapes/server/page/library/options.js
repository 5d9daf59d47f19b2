// The settings for new transcripts. The server says which models it has, and what each can do.
import { $, element } from "../dom.js";
import { recalled, remember } from "../preferences.js";
import { jobs } from "../server/jobs.js";

let cards = [];

export function showModels(listed) {
  // A model may be served under several names.
  cards = listed.filter((card, index) => listed.findIndex(({ root }) => root === card.root) === index);
  $("model").replaceChildren(...cards.map(({ id }) => element("option", { value: id }, id)));
  const earlier = recalled("options") ?? {};
  if (cards.some(({ id }) => id === earlier.model)) $("model").value = earlier.model;
  $("spk").checked = Boolean(earlier.spk);
  $("channels-field").hidden = !jobs.areKept;
  showLanguages(earlier.language);
}

function showLanguages(wanted) {
  const card = cards.find(({ id }) => id === $("model").value);
  const sorted = card.languages.toSorted((a, b) => a.name.localeCompare(b.name));
  const detect = sorted.length === 1 ? [] : [{ code: "auto", name: "Detect automatically" }];
  // The server's own language may name a script too, as zh-TW does.
  const isListed = !card.language || sorted.some(({ code }) => code === card.language);
  const choices = [...detect, ...(isListed ? [] : [{ code: card.language, name: card.language }]), ...sorted];
  $("language").replaceChildren(...choices.map(({ code, name }) => element("option", { value: code }, name)));
  $("language").value = [wanted, card.language, choices[0].code].find((code) =>
    choices.some((each) => each.code === code),
  );
  $("translate-field").hidden = !card.can_translate;
}

// The fields of a request for a file.
export const chosenOptions = () => ({ ...liveOptions(), channels: $("channels").checked ? "separate" : "mix" });

// Those that also apply to the microphone.
export function liveOptions() {
  const task = $("translate").checked && !$("translate-field").hidden ? "translate" : "transcribe";
  const [model, language, hotwords] = ["model", "language", "hotwords"].map((id) => $(id).value);
  return { model, language, hotwords, task, spk: $("spk").checked };
}

function keep() {
  const { model, language, spk } = chosenOptions();
  remember("options", { model, language, spk });
}

$("model").onchange = () => {
  showLanguages($("language").value);
  keep();
};
$("language").onchange = keep;
// Separate channels are the speakers, so one choice takes the place of the other.
$("spk").onchange = $("channels").onchange = ({ target }) => {
  $(target.id === "spk" ? "channels" : "spk").checked = false;
  keep();
};
