// Files on their way to the server, one at a time. Until it is a job, each has an entry that looks like one.
import { jobs } from "../server/jobs.js";
import { chosenOptions } from "./options.js";

export class Uploads {
  entries = []; // the newest first
  #hooks;
  #numAdded = 0;
  #isSending = false;

  // `canSend()` says whether the server is ready. `onEnd(entry, job)` gets no job if the file was refused.
  constructor(hooks) {
    this.#hooks = hooks;
  }

  get isBusy() {
    return this.entries.some(({ status }) => status !== "failed");
  }

  find(id) {
    return this.entries.find((entry) => entry.id === id);
  }

  add(file) {
    const entry = { id: `upload-${++this.#numAdded}`, status: "waiting", filename: file.name, progress: 0, file };
    Object.assign(entry, { warnings: [], created_at: Date.now() / 1000, work: new AbortController() });
    if (this.#hooks.canSend()) entry.options = chosenOptions();
    this.entries.unshift(entry);
    this.resume();
    return entry;
  }

  remove(entry) {
    this.entries = this.entries.filter((other) => other !== entry);
    entry.work.abort();
    this.#hooks.onChange();
  }

  async resume() {
    this.#hooks.onChange();
    const entry = this.entries.findLast(({ status }) => status === "waiting");
    if (!entry || this.#isSending || !this.#hooks.canSend()) return;
    this.#isSending = true;
    await this.#send(entry);
    this.#isSending = false;
    this.resume();
  }

  async #send(entry) {
    const onProgress = (progress) => {
      entry.progress = progress;
      this.#hooks.onChange();
    };
    entry.status = "uploading";
    onProgress(0);
    try {
      const job = await jobs.add(entry.file, entry.options ?? chosenOptions(), onProgress, entry.work.signal);
      this.entries = this.entries.filter((other) => other !== entry);
      this.#hooks.onEnd(entry, job);
    } catch (error) {
      if (entry.work.signal.aborted) return;
      Object.assign(entry, error.status === 401 ? { status: "waiting" } : { status: "failed", error });
      if (entry.error) this.#hooks.onEnd(entry);
    }
  }
}
