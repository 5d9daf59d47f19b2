// The open recording: its title, its progress, and its text as that arrives and is saved.
import { $, setText, showMenu, toast } from "../dom.js";
import { Draft, versionOf } from "../editor/draft.js";
import { Editor } from "../editor/editor.js";
import { Saver } from "../editor/saver.js";
import { sharing } from "../editor/versions.js";
import { jobs } from "../server/jobs.js";
import { clock, date, directionOf, isFinishing, isUnderWay, languageName, progressOf, titleOf } from "../wording.js";
import { downloadItems, fetchResult, saveFrom } from "./downloads.js";
import { showNotices, showWarnings } from "./notices.js";
import { Player } from "./player.js";

const SAVE_STATES = { saved: "Saved", saving: "Saving…", waiting: "Not saved yet" };
const VIDEO_NAME = /\.(avi|flv|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|ts|wmv)$/i;
const LARGE_FILE_BYTES = 50e6;
const DIRECTION_PARAGRAPHS = 50;
// After fetching the text so far or the subtitles, the server gets this many times as long for other work.
const REST_FACTOR = 4;

export class RecordingView {
  #hooks;
  #player = new Player();
  #editor = new Editor(this.#player, () => this.#open?.saver?.save());
  // { id, search, job, text, draft, saver, isGone, told }, and what is being fetched for it
  #open = null;

  constructor(hooks) {
    this.#hooks = hooks;
    this.#player.onLoaded = () => {
      this.#render();
      this.#loadSubtitles();
    };
    $("download").onclick = () => this.#showDownloads();
    $("more").onclick = () => this.#showMore();
    $("stop").onclick = () => (this.#open.job.file ? hooks.onDelete(this.#open.job) : this.#update(jobs.stop(this.id)));
    $("title").onchange = () => this.#update(jobs.rename(this.id, $("title").value));
    addEventListener("beforeunload", () => $("title").blur()); // which saves what has been typed there
    $("title").onkeydown = ({ key, isComposing }) => {
      if (key === "Escape") $("title").value = titleOf(this.#open.job);
      if (["Enter", "Escape"].includes(key) && !isComposing) $("scroller").focus();
    };
  }

  get id() {
    return this.#open?.id;
  }

  get isUnderWay() {
    return Boolean(this.#open?.job && isUnderWay(this.#open.job));
  }

  // `search` is looked for in its text. Without an id, it closes the one that is open.
  open(id, search) {
    if (id === this.id) return;
    $("title").blur();
    this.#open?.saver?.save();
    this.#open = id ? { id, search } : null;
    this.#editor.show(null, false);
    this.#player.load(null);
    showWarnings([]);
    if (id) this.#render();
  }

  // Is given the job whenever there is news of it.
  show(job) {
    const open = this.#open;
    if (job.id !== open?.id) return;
    open.isGone = job.status === "cancelled";
    if (!open.isGone) {
      open.job = job;
      open.saver?.notice(job.revision);
      this.#loadText(open);
    }
    this.#render();
  }

  tell(id, text) {
    if (id !== this.id) return toast(text, `#${id}`);
    this.#open.told = text;
    this.#render();
  }

  async #update(request) {
    await request.then(this.#hooks.onJob, (error) => toast(error.message));
  }

  async #loadText(open) {
    const { job } = open;
    const stage = `${job.status} ${job.progress} ${job.audio_track}`;
    const isResting = isUnderWay(job) && performance.now() < open.restUntil;
    if (job.file || job.status === "failed" || open.saver || open.isLoading || isResting || stage === open.loadedStage)
      return;
    const start = performance.now();
    open.isLoading = true;
    // If it fails, the next news of the job brings another try.
    const [text, mediaUrl] = await Promise.all([jobs.text(open.id), jobs.mediaUrl(open.id)]).catch(() => []);
    open.isLoading = false;
    if (!text || open !== this.#open) return;
    Object.assign(open, {
      loadedStage: stage,
      restUntil: performance.now() + REST_FACTOR * (performance.now() - start),
    });
    // The recording of a dictation that goes on in another tab is still growing, and a queued job has no track yet.
    const isFirst = !open.text;
    if (isFirst || job.duration > open.mediaSeconds || job.audio_track !== open.mediaTrack)
      this.#player.load(open.id, mediaUrl, job.duration, Boolean(job.audio_track));
    Object.assign(open, { mediaSeconds: job.duration ?? Infinity, mediaTrack: job.audio_track });
    this.#showText(open, text);
    this.#render();
    if (isFirst) this.#goToPlace(open.search);
  }

  #showText(open, text) {
    const version = open.draft ? sharing(versionOf(text), open.draft.version) : versionOf(text);
    open.text = { ...text, paragraphs: null };
    open.draft = Saver.unsaved.get(open.id)?.draft ?? new Draft(version);
    if (text.revision !== null) {
      open.saver = Saver.unsaved.get(open.id) ?? new Saver(open.id, open.draft, text.revision);
      open.saver.onState = () => this.#onSaveState(open);
    }
    const sample = version.paragraphs.slice(0, DIRECTION_PARAGRAPHS).map((paragraph) => paragraph.text);
    this.#hooks.onDirection(directionOf(sample.join("")));
    showWarnings(text.warnings, (time) => this.#player.playFrom(time, true));
    this.#editor.show(open.draft, Boolean(open.saver));
    this.#loadSubtitles();
  }

  #goToPlace(search) {
    const { finder } = this.#editor;
    if (search) finder.showFor(search);
    if (finder.hasMatches) return;
    finder.close();
    this.#player.resume();
  }

  #onSaveState(open) {
    const { state } = open.saver;
    if (state === open.shownState) return;
    open.shownState = state;
    this.#hooks.onSaveState();
    if (open !== this.#open) return;
    this.#render();
    if (state === "saved") this.#loadSubtitles();
  }

  // They are the very ones that a download gives.
  async #loadSubtitles() {
    const open = this.#open;
    if (!this.#player.hasPicture || !this.#hasResult) return;
    open.needsSubtitles = true;
    if (open.isSubtitling) return;
    open.isSubtitling = true;
    while (open.needsSubtitles && open === this.#open) {
      open.needsSubtitles = false;
      const start = performance.now();
      const vtt = await fetchResult(open.id, "vtt").catch(() => null);
      if (vtt && open === this.#open) this.#player.showSubtitles(vtt);
      await new Promise((resolve) => setTimeout(resolve, REST_FACTOR * (performance.now() - start)));
    }
    open.isSubtitling = false;
  }

  get #hasResult() {
    const { job, saver, isGone } = this.#open;
    return !isGone && (Boolean(saver) || job?.status === "completed");
  }

  #render() {
    const { job, text, draft, saver, told } = this.#open;
    const isGone = this.#open.isGone || saver?.state === "gone";
    const hasText = Boolean(draft?.paragraphs.length);
    const isBusy = this.isUnderWay && !isGone;
    const title = job ? titleOf(job) : "";
    if (document.activeElement !== $("title")) $("title").value = title;
    $("title").disabled = !job || Boolean(job.file) || isGone;
    document.title = [isBusy && `${Math.floor(100 * job.progress)}%`, title, "Stapes"].filter(Boolean).join(" · ");
    const languages = text?.languages.map(languageName).join(", ");
    const facts = job ? [date(job.created_at), job.duration && clock(job.duration), languages, job.model] : [];
    setText($("facts"), facts.filter(Boolean).join(" · "));
    if (draft) draft.duration = job.duration ?? Infinity;

    $("download").hidden = !hasText;
    $("more").hidden = !job || isGone;
    $("work").hidden = !isBusy;
    if (isBusy) this.#renderProgress(job);
    $("no-text").hidden = hasText || !(isBusy || text);
    const ending = job?.status === "stopped" ? "No text had come by then." : "No speech was found in this recording.";
    setText($("no-text"), isBusy ? "The text will appear here as it is transcribed." : ending);
    setText($("save-state"), (!isGone && SAVE_STATES[saver?.state]) || "Not saved");
    $("save-state").classList.toggle("alarm", Boolean(isGone || saver?.hasTrouble));
    const lacksPicture = this.#player.lacksPicture && VIDEO_NAME.test(job.filename);
    const onAgain = () => this.#again().catch((error) => toast(error.message));
    showNotices({ job, saver, isGone, hasText, told, lacksPicture, onAgain });
  }

  #renderProgress(job) {
    setText($("work-status"), progressOf(job, this.#open.text?.awaits_speakers));
    const isOnServer = jobs.areKept && !job.file;
    setText(
      $("work-hint"),
      isOnServer ? "You may close the page meanwhile. Correcting begins when it is done." : "Keep this page open.",
    );
    setText($("stop"), job.file ? "Cancel" : "Stop");
    if (job.progress && !isFinishing(job)) $("progress").value = job.progress;
    else $("progress").removeAttribute("value");
  }

  #showDownloads() {
    const { job, draft, saver } = this.#open;
    showMenu(
      $("download"),
      downloadItems({ job, draft, saver, hasResult: this.#hasResult, onLayout: () => this.#loadSubtitles() }),
    );
  }

  #showMore() {
    const { job, text } = this.#open;
    const { hasPicture, isSoundOnly } = this.#player;
    const switchSound = {
      label: isSoundOnly ? "Play the original file" : "Play the sound alone",
      run: () => this.#player.setSoundOnly(!isSoundOnly),
    };
    showMenu($("more"), [
      !job.file && { label: "Rename", run: () => $("title").select() || $("title").focus() },
      { label: "Transcribe again…", run: () => this.#again() },
      Boolean(text) && {
        label: "Download the recording",
        run: async () => saveFrom(job.filename, await jobs.mediaUrl(job.id)),
      },
      jobs.areKept && (hasPicture || isSoundOnly || Boolean(job.audio_track)) && switchSound,
      null,
      { label: "Delete…", run: () => this.#hooks.onDelete(job) },
    ]);
  }

  async #again() {
    const { job } = this.#open;
    if (job.bytes > LARGE_FILE_BYTES) toast("Fetching the recording…");
    const file = new File([job.file ?? (await jobs.upload(job.id))], job.filename);
    if (job.file) this.#hooks.onDelete(job);
    this.#hooks.onAgain(file);
  }
}
