// The page's controls. Whatever comes from the server is only ever put in as text.
import { transcribeMicrophone } from "./microphone.js";
import { TranscriptView, clock } from "./transcript.js";
import { authorization, transcribeFile } from "./upload.js";

// A download's address must outlive the click, since the browser reads it later.
const DOWNLOAD_LIFETIME_MS = 60_000;

const $ = (id) => document.getElementById(id);
const player = $("player");
const view = new TranscriptView($("transcript"), player);

let current = null; // the AbortController of the work under way
let files = {};
let stem = "";

function choices() {
  const { value: language } = $("language");
  return { language, hotwords: $("hotwords").value, spk: $("speakers").checked, key: $("key").value.trim() };
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function showWarnings(warnings) {
  const items = warnings.map((text) => Object.assign(document.createElement("li"), { textContent: text }));
  $("warnings").replaceChildren(...items);
  $("warnings").hidden = !warnings.length;
}

function setAudio(blob) {
  URL.revokeObjectURL(player.src);
  player.hidden = !blob;
  if (blob) player.src = URL.createObjectURL(blob);
  else player.pause();
}

function setBusy(busy) {
  const hadFocus = [$("record"), $("stop")].includes(document.activeElement);
  $("record").hidden = busy;
  $("stop").hidden = !busy;
  if (hadFocus) $(busy ? "stop" : "record").focus();
}

// `work` is given an abort signal, and resolves to the server's last frame.
async function run(name, status, work) {
  current?.abort();
  const own = (current = new AbortController());
  showError("");
  showWarnings([]);
  view.begin();
  setBusy(true);
  $("result").hidden = false;
  $("downloads").hidden = $("hint").hidden = true;
  $("status").textContent = status;
  try {
    showResult(name, await work(own.signal));
  } catch (error) {
    if (own !== current) return;
    view.setTail("");
    $("status").textContent = "Stopped before the end";
    $("result").hidden = view.isEmpty;
    if (!own.signal.aborted) showError(error.message);
    if (error.needsKey) $("key").focus();
  } finally {
    if (own === current) setBusy(false);
  }
}

function showResult(name, result) {
  const language = result.languages.map(({ code }) => code).join(", ");
  const summary = result.segments.length ? [`${result.words.length} words`, language] : ["no speech was found"];
  $("status").textContent = [name, ...summary, result.timing].filter(Boolean).join(" · ");
  view.finish(result.segments);
  showWarnings(result.warnings);
  showError(result.error ?? "");
  files = { srt: result.srt, vtt: result.vtt, txt: view.plainText() };
  stem = name.replace(/\.[^.]*$/, "");
  $("downloads").hidden = $("hint").hidden = !result.segments.length;
}

function useFile(file) {
  if (!file) return;
  setAudio(file);
  $("stop").onclick = () => current.abort();
  run(file.name, `Transcribing ${file.name}…`, async (signal) => {
    const start = performance.now();
    const result = await transcribeFile(file, choices(), view, signal);
    return { ...result, timing: `done in ${((performance.now() - start) / 1000).toFixed(1)} s` };
  });
}

function useMicrophone() {
  setAudio(null);
  const stopped = new Promise((resolve) => ($("stop").onclick = resolve));
  const events = {
    stopped,
    onListening: () => ($("status").textContent = "Listening…"),
    onFinishing: () => ($("status").textContent = "Finishing…"),
  };
  run("Recording", "Waiting for the microphone…", async (signal) => {
    const result = await transcribeMicrophone(choices(), view, signal, events);
    setAudio(result.audio);
    return { ...result, timing: clock(result.usage.seconds) };
  });
}

function download(format) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([files[format]], { type: "application/octet-stream" }));
  link.download = `${stem}.${format}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_LIFETIME_MS);
}

async function describeServer() {
  try {
    const reply = await fetch("v1/models", { headers: authorization(choices().key) });
    if (reply.status === 401) $("key-field").hidden = false;
    const body = await reply.json();
    const refusal = reply.status === 401 ? "Needs an access key" : body.error?.message;
    $("model").textContent = reply.ok ? body.data[0].id : refusal;
    if (reply.ok) $("language").placeholder = body.data[0].language ?? "Detect";
  } catch {
    $("model").textContent = "The server cannot be reached";
  }
}

$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  useFile($("file").files[0]);
  $("file").value = ""; // So that the same file can be chosen again, with other options.
};
$("record").onclick = useMicrophone;
$("key").onchange = describeServer;
$("downloads").onclick = ({ target }) => target.dataset.format && download(target.dataset.format);
player.onerror = () => {
  player.hidden = true;
};
view.onUnplayable = () => showError("This browser cannot play that kind of file, so its words cannot be heard here.");

document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const dropped = event.dataTransfer.files;
  if (dropped.length > 1) showError("Drop one recording at a time.");
  else useFile(dropped[0]);
};

describeServer();
