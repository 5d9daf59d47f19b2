// Plays a recording, and shows its picture and subtitles if it is a video.
import { $, element, setText, toast } from "../dom.js";
import { recalled, remember } from "../preferences.js";
import { jobs } from "../server/jobs.js";
import { clock } from "../wording.js";
import { seeksBadly } from "./seeking.js";

const SKIP_SECONDS = 5;
const MAX_PLACES = 50; // recordings in which the browser remembers the user's place
const MIN_RELOAD_MS = 5000;

const media = $("media");

export class Player {
  onTime = () => {};
  onLoaded = () => {};
  #source = null; // { id, duration, work }, and how it is being played
  #frame = 0;

  constructor() {
    $("play").onclick = media.onclick = () => this.toggle();
    $("back").onclick = () => this.skip(-1);
    $("forward").onclick = () => this.skip(1);
    $("seek").oninput = () => this.seek(Number($("seek").value), true);
    $("seek").onkeydown = (event) => {
      const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (way) event.preventDefault();
      if (way) this.skip(way);
    };
    $("speed").value = recalled("speed") ?? 1;
    $("speed").onchange = () => this.changeSpeed(0);
    this.changeSpeed(0);
    media.ondblclick = () => (document.fullscreenElement ? document.exitFullscreen() : media.requestFullscreen?.());
    media.onplay = media.onpause = media.onemptied = () => this.#showState();
    media.ontimeupdate = media.ondurationchange = () => this.report();
    media.onloadedmetadata = () => this.#onLoaded().catch(() => {}); // The file plays as it is.
    addEventListener("pagehide", () => this.#keepPlace());
    media.onerror = () => this.#recover().catch(() => {}); // Pressing Play tries again, and says what is wrong.
  }

  get time() {
    return media.currentTime;
  }

  get hasPicture() {
    return !$("screen").hidden;
  }

  get lacksPicture() {
    return Boolean(this.#source?.lacksPicture);
  }

  get isSoundOnly() {
    return Boolean(this.#source?.isSoundOnly);
  }

  get #duration() {
    return Number.isFinite(media.duration) ? media.duration : (this.#source?.duration ?? 0);
  }

  get #isUnplayable() {
    return Boolean(media.error) || !media.getAttribute("src");
  }

  // Without an id, it lets go of the recording. `isOtherTrack` says that the file itself may play the wrong sound.
  load(id, url, duration, isOtherTrack = false) {
    this.#keepPlace();
    this.#release();
    this.#source?.work.abort();
    this.#source = id && { id, duration, isOtherTrack, work: new AbortController() };
    this.showSubtitles(null);
    $("player").hidden = !id;
    $("screen").hidden = true;
    if (id && !isOtherTrack) media.src = url;
    else media.removeAttribute("src");
    media.load();
    media.currentTime = 0;
    this.report();
    if (isOtherTrack) this.setSoundOnly(true).catch(() => {}); // Pressing Play tries again, and says what is wrong.
  }

  // Goes back to where the user left this recording.
  resume() {
    const time = recalled("places")?.[this.#source.id];
    if (time) this.seek(time, true);
  }

  #keepPlace() {
    if (!this.#source || !jobs.areKept || !media.readyState) return;
    const others = Object.entries(recalled("places") ?? {}).filter(([id]) => id !== this.#source.id);
    const time = media.ended ? 0 : this.time;
    remember("places", Object.fromEntries([...others.slice(-MAX_PLACES), [this.#source.id, time]]));
  }

  #release() {
    if (this.isSoundOnly) URL.revokeObjectURL(media.src);
  }

  async #onLoaded() {
    const source = this.#source;
    $("screen").hidden = !media.videoWidth;
    if (!source.isSoundOnly || !source.isOtherTrack) source.lacksPicture ??= !media.videoWidth;
    this.onLoaded();
    if (media.videoWidth) return;
    if (source.isSoundOnly || source.isOtherTrack || source.isChecked || !jobs.areKept) return;
    source.isChecked = true;
    if ((await seeksBadly(media, source.duration)) && source === this.#source) await this.setSoundOnly(true);
  }

  // The server decodes what a browser cannot play, or cannot find its place in.
  async setSoundOnly(isSoundOnly) {
    const source = this.#source;
    if (source.isSwitching) return;
    source.isSwitching = true;
    const fetching = isSoundOnly
      ? jobs.sound(source.id, source.work.signal).then(URL.createObjectURL)
      : jobs.mediaUrl(source.id);
    const url = await fetching.finally(() => (source.isSwitching = false));
    if (source !== this.#source) return isSoundOnly && URL.revokeObjectURL(url);
    const time = this.time;
    this.#release();
    Object.assign(source, { isSoundOnly, reloadedAt: performance.now() });
    media.src = url;
    media.currentTime = time;
    if (source.wantsToPlay) this.#play();
  }

  // The format may be one that this browser lacks, or the ticket may have expired, or the server be away.
  async #recover() {
    const source = this.#source;
    if (!source || source.isSoundOnly) return;
    const isFormatFault = media.error.code !== MediaError.MEDIA_ERR_NETWORK;
    const isThere = (await fetch(media.src, { headers: { Range: "bytes=0-0" } })).ok;
    if (source !== this.#source) return;
    if (isThere && isFormatFault) await this.setSoundOnly(true);
    else if (!(performance.now() - source.reloadedAt < MIN_RELOAD_MS)) await this.setSoundOnly(false);
  }

  toggle() {
    if (!this.#source) return;
    this.#source.wantsToPlay = media.paused || this.#isUnplayable;
    if (!this.#source.wantsToPlay) media.pause();
    else if (!this.#isUnplayable) this.#play();
    else if (this.#source.isSwitching) toast("The sound is being prepared, and will play in a moment.");
    else this.#retry();
  }

  #retry() {
    const needsDecoding = this.isSoundOnly || this.#source.isOtherTrack || !jobs.areKept;
    this.setSoundOnly(needsDecoding).catch((error) => toast(error.message));
  }

  #play() {
    media.play().catch(() => {}); // It was paused at once, or the error's own event deals with it.
  }

  playFrom(time, isJump = false) {
    this.seek(time, isJump);
    if (media.paused || media.error) this.toggle();
  }

  // `isJump` makes the text scroll to that place.
  seek(time, isJump = false) {
    media.currentTime = Math.max(0, Math.min(time, this.#duration || time));
    this.report(isJump);
  }

  skip(way) {
    this.seek(this.time + way * SKIP_SECONDS, true);
  }

  changeSpeed(step) {
    const list = $("speed");
    list.selectedIndex = Math.max(0, Math.min(list.selectedIndex + step, list.length - 1));
    media.playbackRate = media.defaultPlaybackRate = Number(list.value);
    remember("speed", list.value);
  }

  report(isJump = false) {
    Object.assign($("seek"), { max: this.#duration, value: this.time, ariaValueText: clock(this.time) });
    $("seek").style.setProperty("--done", `${(100 * this.time) / this.#duration || 0}%`);
    setText($("position"), clock(this.time));
    setText($("length"), clock(this.#duration));
    this.onTime(this.time, { isPlaying: !media.paused, isJump });
  }

  #showState() {
    $("play").ariaLabel = media.paused ? "Play" : "Pause";
    $("play")
      .querySelector("use")
      .setAttribute("href", media.paused ? "#i-play" : "#i-pause");
    if (media.ended && this.#source) this.#source.wantsToPlay = false;
    // The element reports its time only four times a second, which would pass over short words.
    const follow = () => {
      if (media.paused) return;
      this.report();
      this.#frame = requestAnimationFrame(follow);
    };
    cancelAnimationFrame(this.#frame);
    follow();
  }

  showSubtitles(vtt) {
    for (const track of media.querySelectorAll("track")) {
      track.track.mode = "disabled";
      URL.revokeObjectURL(track.src);
      track.remove();
    }
    if (!vtt) return;
    const src = URL.createObjectURL(new Blob([vtt], { type: "text/vtt" }));
    media.appendChild(element("track", { kind: "subtitles", label: "Transcript", src })).track.mode = "showing";
  }
}
