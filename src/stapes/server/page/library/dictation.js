// The view of a dictation while it is spoken.
import { $, setText } from "../dom.js";
import { jobs } from "../server/jobs.js";
import { clock, directionOf } from "../wording.js";
import { transcribeMicrophone } from "./microphone.js";

const NEAR_END_PIXELS = 80;
const DIRECTION_CHARACTERS = 500;

// Resolves to { jobId, error }. It has no job if it ended before any sound came.
export async function dictate(options, { onJob, onDirection }) {
  const text = document.createTextNode("");
  let jobId;
  let seconds = 0;
  const setStatus = (status) => setText($("live-status"), status);
  $("live-text").replaceChildren(text, $("live-tail"));
  $("live-tail").textContent = $("live-clock").textContent = "";
  setStatus("Waiting for the microphone…");

  function write(change) {
    const scroller = $("live-scroller");
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
    change();
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
    onDirection(directionOf(text.data.slice(0, DIRECTION_CHARACTERS)));
  }

  const { result, error, rate } = await transcribeMicrophone(options, {
    stopped: new Promise((resolve) => ($("end-dictation").onclick = resolve)),
    onListening: () => setStatus("Listening…"),
    onFinishing: () => setStatus("Finishing…"),
    onJob: (id) => onJob((jobId = id)),
    onText: (delta) => write(() => text.appendData(delta)),
    onTail: (tail) => write(() => setText($("live-tail"), tail)),
    onAudio(samples, sampleRate) {
      jobs.dictation.addAudio(samples);
      setText($("live-clock"), clock((seconds += samples.length / sampleRate)));
      const peak = samples.reduce((most, sample) => Math.max(most, sample), 0);
      $("level").style.setProperty("--level", Math.sqrt(peak / 32767));
    },
  });
  return { jobId: jobId ?? jobs.dictation.finish({ result, textSoFar: text.data, rate, model: options.model }), error };
}
