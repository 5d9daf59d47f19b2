// Joins the parts of the page, and decides which view shows. The address names the recording that is open.
import { $, ask, setText, toast } from "./dom.js";
import { Saver } from "./editor/saver.js";
import { dictate } from "./library/dictation.js";
import { RecordingList } from "./library/list.js";
import { liveOptions, showModels } from "./library/options.js";
import { offerAgain, setUpFiles, showStartError } from "./library/start.js";
import { Uploads } from "./library/uploads.js";
import { RecordingView } from "./recording/view.js";
import { hasKey, isLocked, pointAtKey, setUpAccess, unlock } from "./server/access.js";
import { requestJson } from "./server/http.js";
import { chooseJobs, jobs } from "./server/jobs.js";
import { counted, isUnderWay, sentence, titleOf } from "./wording.js";

const BUSY_POLL_MS = 700;
const IDLE_POLL_MS = 4000;
const NO_ANSWER = [0, 502, 504]; // statuses, the last two from a proxy

let isConnected = false;
let dictation = null; // { id }, while the microphone is on
let pollTimer;
const awaited = new Set(); // the ids of this tab's jobs, until they end

const openId = () => location.hash.slice(1);
const isOnStart = () => !openId();

const list = new RecordingList({
  onQuery: refresh,
  onDelete: remove,
  noteOf: ({ id }) => (id === dictation?.id ? "Listening…" : Saver.unsaved.get(id)?.hasTrouble ? "Not saved" : null),
});
const uploads = new Uploads({ canSend: () => isConnected && !isLocked(), onChange: render, onEnd: endUpload });
const recording = new RecordingView({
  onDelete: remove,
  onDirection: setDirection,
  onSaveState: render,
  onJob(job) {
    list.put(job.id, job);
    render();
    refresh();
  },
  onAgain(file) {
    go("");
    offerAgain(file);
    $("again-start").focus();
  },
});

function go(id, how = "pushState") {
  history[how](null, "", id ? `#${id}` : location.pathname + location.search);
  route();
}

function route() {
  const id = openId();
  const view = !id ? "start" : id === dictation?.id ? "dictation" : "recording";
  for (const name of ["start", "dictation", "recording"]) $(name).hidden = name !== view;
  showLibrary(false);
  offerAgain(null);
  recording.open(view === "recording" ? id : null, list.search);
  if (view !== "recording") document.title = "Stapes";
  const known = list.jobs.find((job) => job.id === id);
  if (known) recording.show(known);
  render();
  refresh();
}

function render() {
  list.render(uploads.entries, openId());
  const upload = uploads.find(openId());
  if (upload) recording.show(upload);
}

function setDirection(direction) {
  if (direction && document.dir !== direction) document.dir = direction;
}

function showLibrary(isShown) {
  document.body.classList.toggle("with-library", isShown);
  document.querySelector("main").inert = isShown;
}

// Resolves to whether the server is there and accepts the key.
async function connect({ isAsked = true } = {}) {
  try {
    const { data } = await requestJson("v1/models");
    await chooseJobs();
    if (!isConnected) showModels(data);
  } catch (error) {
    if (error.status !== 401) showTrouble(error);
    else pointAtKey(isAsked);
    return false;
  }
  isConnected = true;
  unlock();
  describeStorage();
  uploads.resume();
  refresh();
  return true;
}

function describeStorage() {
  const isLocal = /^(localhost|127\.[\d.]+|\[::1\])$/.test(location.hostname);
  let text = hasKey() ? "Kept on the server, for your key only." : "Kept on the server, for everyone who can reach it.";
  if (isLocal && !hasKey()) text = "Kept on the server until you delete them.";
  if (list.jobs.some((job) => job.expires_at)) text = text.replace(" until you delete them", " for a limited time");
  if (!jobs.areKept)
    text = "This server keeps no recordings, so they cannot be corrected, and last only as long as this tab.";
  setText($("storage"), text);
}

function showTrouble(error) {
  const isAway = error && NO_ANSWER.includes(error.status);
  if (isAway) isConnected = false; // It may come back with other models. Until then, new files wait.
  $("offline").hidden = !error;
  if (error)
    setText(
      $("offline"),
      isAway ? "The server cannot be reached. The page will go on when it is back." : error.message,
    );
}

// Fetches the list and the open recording, and does so again in a while.
async function refresh() {
  clearTimeout(pollTimer);
  if (isLocked()) return;
  let isBusy = true;
  try {
    if (!isConnected) return void (await connect({ isAsked: false }));
    await list.load();
    await refreshOpen();
    showTrouble(null);
    describeStorage();
    announceEnds();
    isBusy = list.jobs.some(isUnderWay) || recording.isUnderWay;
  } catch (error) {
    if (error.status === undefined) throw error;
    if (error.status !== 401) showTrouble(error);
  } finally {
    render();
    clearTimeout(pollTimer);
    if (isBusy || !document.hidden) pollTimer = setTimeout(refresh, isBusy ? BUSY_POLL_MS : IDLE_POLL_MS);
  }
}

async function refreshOpen() {
  const id = recording.id;
  if (!id || uploads.find(id)) return;
  try {
    recording.show(list.jobs.find((job) => job.id === id) ?? (await jobs.get(id)));
  } catch (error) {
    if (error.status !== 404) throw error;
    recording.show({ id, status: "cancelled" });
  }
}

function announceEnds() {
  for (const job of list.jobs) {
    if (isUnderWay(job) || !awaited.delete(job.id) || job.id === openId()) continue;
    toast(job.error ? `${job.filename}: ${sentence(job.error.message)}` : `${titleOf(job)} is ready.`, `#${job.id}`);
  }
}

// Whatever is on screen stays there, and the new files join the list.
function addFiles(files) {
  if (!files.length) return;
  showStartError("");
  const [first] = files.map((file) => uploads.add(file));
  if (isOnStart()) go(first.id);
  else toast(`${files.length > 1 ? counted(files.length, "file") : first.filename} added to the list.`);
  if (isLocked()) connect();
}

function endUpload(entry, job) {
  if (job) {
    awaited.add(job.id);
    list.put(job.id, job);
    if (entry.id === openId()) go(job.id, "replaceState");
    else refresh();
    return;
  }
  if (entry.id !== openId()) toast(`${entry.filename}: ${entry.error.message}`, `#${entry.id}`);
  // If the server is away, the files behind this one must wait, and not fail in turn.
  if (NO_ANSWER.includes(entry.error.status)) {
    isConnected = false;
    refresh();
  }
}

async function startDictation() {
  if (dictation) return go(dictation.id);
  showStartError("");
  // A browser tells nothing about why a WebSocket was refused, so a plain request tries the key first.
  if (!(await connect()) || dictation) return;
  const own = (dictation = { id: "dictation" });
  go(own.id);
  $("end-dictation").focus();
  const onJob = (id) => {
    const wasOpen = openId() === own.id;
    own.id = id;
    if (wasOpen) go(id, "replaceState");
  };
  const onDirection = (direction) => openId() === own.id && setDirection(direction);
  const { jobId, error } = await dictate(liveOptions(), { onJob, onDirection }).catch(({ message }) => ({
    error: message,
  }));
  dictation = null;
  if (openId() === own.id) go(jobId ?? "", "replaceState");
  if (error && jobId)
    recording.tell(jobId, `The dictation ended early. ${error} What the server had received is kept.`);
  else if (error) showStartError(error);
}

async function remove(job) {
  const upload = uploads.find(job.id);
  if (upload) {
    uploads.remove(upload);
  } else {
    $("delete-name").textContent = titleOf(job);
    if ((await ask($("confirm-delete"))) !== "delete") return;
    try {
      await jobs.remove(job.id);
    } catch (error) {
      if (error.status !== 404) return toast(error.message);
    }
    Saver.unsaved.get(job.id)?.abandon();
    list.put(job.id, null);
  }
  if (job.id === openId()) go("", "replaceState");
  render();
  $(isOnStart() && !document.querySelector("main").inert ? "choose" : "new").focus();
}

setUpAccess(connect);
setUpFiles(addFiles);
$("dictate").onclick = startDictation;
$("show-keys").onclick = () => ask($("keys"));
for (const button of document.querySelectorAll(".show-library")) {
  button.onclick = () => {
    showLibrary(true);
    $("hide-library").focus();
  };
}
$("hide-library").onclick = () => showLibrary(false);
$("library").onclick = ({ target }) => target.closest("a") && showLibrary(false);
matchMedia("(max-width: 800px)").onchange = () => showLibrary(false);
addEventListener("hashchange", () => {
  route();
  $(isOnStart() ? "choose" : dictation?.id === openId() ? "end-dictation" : "scroller").focus();
});
addEventListener("focus", refresh);
document.addEventListener("visibilitychange", () => (document.hidden ? Saver.saveAll() : refresh()));
addEventListener("beforeunload", (event) => {
  Saver.saveAll();
  if (Saver.unsaved.size || uploads.isBusy || dictation || (!jobs.areKept && !jobs.isEmpty)) event.preventDefault();
});
route();
