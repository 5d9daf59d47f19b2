// What the user must know about the open recording: its faults, when it will be deleted, and its warnings.
import { $, element, setText } from "../dom.js";
import { clock, counted, date, sentence } from "../wording.js";

const TIME = /(?<![\d.])(\d+\.\d) s(?=[:,.]| to | onward| and )/;

let shown = "";

// Each notice is { text, isError?, actions? }, with a function for the label of each button.
function noticesOf({ job, saver, isGone, hasText, told, onAgain }) {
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
    job?.error && { text: sentence(job.error.message), isError: true, actions: again },
    job?.status === "stopped" && !job.error && { text: "The transcription was stopped, so this is the text up to that point.", actions: again },
    job?.expires_at && {
      text: `This server deletes the recording and its text on ${date(job.expires_at)}. Each correction puts that off. Download what you want to keep.`,
    },
    ...(job?.warnings ?? []).map((warning) => ({ text: sentence(warning) })),
  ].filter(Boolean);
}

export function showNotices(state) {
  const notices = noticesOf(state);
  const wanted = JSON.stringify([state.job?.id, notices]);
  if (wanted === shown) return;
  shown = wanted;
  const nodeOf = ({ text, isError, actions = {} }) => {
    const buttons = Object.entries(actions).map(([label, onclick]) => element("button", { onclick }, label));
    const kind = isError ? { className: "notice error", role: "alert" } : { className: "notice" };
    return element("div", kind, element("p", {}, text), ...buttons);
  };
  $("notices").replaceChildren(...notices.map(nodeOf));
}

// Each time in a warning becomes a button that calls `onTime`.
export function showWarnings(warnings, onTime) {
  const partOf = (text, index) =>
    index % 2 ? element("button", { className: "link", onclick: () => onTime(Number(text)) }, clock(Number(text))) : text;
  const [summary, list] = $("warnings").children;
  $("warnings").hidden = !warnings.length;
  setText(summary.firstChild, `${counted(warnings.length, "warning")} about this transcript`);
  list.replaceChildren(...warnings.map((warning) => element("li", {}, ...sentence(warning).split(TIME).map(partOf))));
}
