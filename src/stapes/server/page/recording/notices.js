// What the user must know about the open recording: its faults, when it will be deleted, and its warnings.
import { $, element, icon, setText } from "../dom.js";
import { clock, counted, date, sentence } from "../wording.js";

const TIME = /(?<![\d.])(\d+\.\d) s(?=[:,.]| to | onward| and )/;

let shown = "";
const dismissed = new Set(); // for as long as the page stays loaded

// Each notice is { text, isError?, actions? }, with a function for the label of each button.
function noticesOf({ job, saver, isGone, hasText, told, lacksPicture, onAgain }) {
  const again = { "Transcribe again…": onAgain };
  if (isGone) {
    const text = hasText
      ? "This recording is no longer on the server. Download its text now if you need it."
      : "There is no such recording. It may have been deleted, or belong to another key.";
    return [{ text, isError: true }];
  }
  return [
    saver?.state === "clash" && {
      text: "This transcript was also changed in another tab, in the same place. Whose change should hold there? All other changes are kept.",
      isError: true,
      actions: { "Keep mine": () => saver.settleClash("mine"), "Take theirs": () => saver.settleClash("theirs") },
    },
    saver?.state === "refused" && { text: `Your last change cannot be saved. ${saver.error.message}`, isError: true },
    told && { text: told },
    lacksPicture && { text: "This file has no picture that this browser can show, so only its sound plays." },
    job?.audio_track && {
      text: `The text is that of audio track ${job.audio_track}, so the player has only that sound. The original file, in the ⋯ menu, may play another.`,
    },
    job?.error && { text: sentence(job.error.message), isError: true, actions: again },
    job?.status === "stopped" &&
      !job.error && { text: "The transcription was stopped, so this is the text up to that point.", actions: again },
    job?.expires_at && {
      text: `This server deletes the recording and its text on ${date(job.expires_at)}. Each correction puts that off. Download what you want to keep.`,
    },
    ...(job?.warnings ?? []).map((warning) => ({ text: sentence(warning) })),
  ].filter(Boolean);
}

export function showNotices(state) {
  // By its opening words, since the date in one moves with each correction.
  const nameOf = (text) => `${state.job?.id} ${text.replace(/\d.*/, "")}`;
  const notices = noticesOf(state).filter(({ text }) => !dismissed.has(nameOf(text)));
  const wanted = JSON.stringify([state.job?.id, notices]);
  if (wanted === shown) return;
  shown = wanted;
  const nodeOf = ({ text, isError, actions = {} }) => {
    const buttons = Object.entries(actions).map(([label, onclick]) => element("button", { onclick }, label));
    const kind = isError ? { className: "notice error", role: "alert" } : { className: "notice" };
    const dismiss = element("button", { className: "quiet", ariaLabel: "Dismiss" }, icon("close"));
    dismiss.onclick = () => {
      dismissed.add(nameOf(text));
      dismiss.parentNode.remove();
      $("scroller").focus();
    };
    return element("div", kind, element("p", {}, text), ...buttons, !isError && dismiss);
  };
  $("notices").replaceChildren(...notices.map(nodeOf));
}

// Each time in a warning becomes a button that calls `onTime`.
export function showWarnings(warnings, onTime) {
  const partOf = (text, index) =>
    index % 2
      ? element("button", { className: "link", onclick: () => onTime(Number(text)) }, clock(Number(text)))
      : text;
  const [summary, list] = $("warnings").children;
  $("warnings").hidden = !warnings.length;
  $("warnings").open &&= warnings.length > 0;
  setText(summary.firstChild, `${counted(warnings.length, "warning")} about this transcript`);
  list.replaceChildren(...warnings.map((warning) => element("li", {}, ...sentence(warning).split(TIME).map(partOf))));
}
