// Saves a draft as it changes, and brings in what other tabs have saved.
import { jobs } from "../server/jobs.js";
import { versionOf } from "./draft.js";
import { changesTowards, isLikeVersion, isSameVersion, merged, sharing } from "./versions.js";

const QUIET_MS = 500; // after a change
const MAX_WAIT_MS = 4000; // while the changes keep coming
const RETRY_MS = 2000;

export class Saver {
  // By job id. Each goes on trying after its recording has been closed.
  static unsaved = new Map();

  state = "saved"; // or saving, waiting (for the server), clash, refused or gone
  error = null;
  onState = () => {};
  #id;
  #saved; // the server's version
  #unconfirmed = null; // a version that was sent, while no answer has come
  #isBehind = false;
  #isAbandoned = false;
  #winner = null;
  #timer;
  #deadline = Infinity;
  #running = null;

  static saveAll() {
    for (const saver of Saver.unsaved.values()) saver.save();
  }

  constructor(id, draft, revision) {
    Object.assign(this, { draft, revision });
    this.#id = id;
    this.#saved = draft.version;
    draft.addEventListener("change", () => this.#onChange());
  }

  get hasTrouble() {
    return !["saved", "saving"].includes(this.state);
  }

  get #isDirty() {
    return Boolean(this.#unconfirmed) || !isSameVersion(this.#saved, this.draft.version);
  }

  // Is told the revision that the server has now.
  notice(revision) {
    if (this.state === "gone" && !this.#isAbandoned) {
      // It was only out of reach, as with another key.
      this.#setState("saving");
      this.save();
    }
    if (revision <= this.revision || this.#running || this.state === "clash") return;
    this.#isBehind = true;
    this.save();
  }

  settleClash(winner) {
    this.#winner = winner;
    this.#setState("saving");
    this.save();
  }

  abandon() {
    this.#isAbandoned = true;
    this.#setState("gone");
  }

  // Resolves to whether the server has all of the draft.
  async save() {
    clearTimeout(this.#timer);
    this.#deadline = Infinity;
    if (!["clash", "gone"].includes(this.state))
      await (this.#running ??= this.#run().finally(() => (this.#running = null)));
    return this.state === "saved";
  }

  #onChange() {
    if (!this.#isDirty && this.state === "saved") return;
    this.#setState(this.state === "saved" ? "saving" : this.state);
    this.#deadline = Math.min(this.#deadline, performance.now() + MAX_WAIT_MS);
    this.#saveIn(Math.min(QUIET_MS, this.#deadline - performance.now()));
  }

  #saveIn(milliseconds) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.save(), milliseconds);
  }

  async #run() {
    try {
      while (this.#isBehind || this.#isDirty) {
        if (!this.#isBehind) await this.#send();
        else if (!(await this.#catchUp())) return this.#setState("clash");
      }
      this.#setState("saved");
    } catch (error) {
      if (error.status === undefined) throw error;
      this.error = error;
      this.#setState(error.mayPass ? "waiting" : error.status === 404 ? "gone" : "refused");
      if (error.mayPass) this.#saveIn(RETRY_MS);
    }
  }

  async #send() {
    const { changes, reached } = changesTowards(this.#saved, this.draft.version);
    try {
      const job = await jobs.edit(this.#id, { revision: this.revision, changes, speakers: reached.speakers });
      [this.#saved, this.revision, this.#unconfirmed] = [reached, job.revision, null];
    } catch (error) {
      // The server may have stored it and only the answer been lost, so the next try looks first.
      if (error.mayPass) this.#unconfirmed = reached;
      this.#isBehind = error.mayPass || error.status === 409;
      if (error.status !== 409) throw error;
    }
  }

  // Returns false if the user has to choose between two changes.
  async #catchUp() {
    const text = await jobs.text(this.#id);
    const fetched = versionOf(text);
    if (this.#unconfirmed && isLikeVersion(fetched, this.#unconfirmed)) {
      this.#saved = this.#unconfirmed;
    } else if (text.revision !== this.revision) {
      const theirs = sharing(fetched, this.#saved);
      const version = merged(this.#saved, this.draft.version, theirs, this.#winner);
      if (!version) return false;
      this.#saved = theirs;
      this.draft.adopt(version);
    }
    [this.revision, this.#isBehind, this.#unconfirmed, this.#winner] = [text.revision, false, null, null];
    return true;
  }

  #setState(state) {
    this.state = state;
    if (this.#isAbandoned || !this.#isDirty) Saver.unsaved.delete(this.#id);
    else Saver.unsaved.set(this.#id, this);
    this.onState();
  }
}
