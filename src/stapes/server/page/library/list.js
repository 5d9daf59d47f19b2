// The list of recordings, with its search.
import { $, element, icon, setChildren, setText } from "../dom.js";
import { jobs } from "../server/jobs.js";
import { clock, date, isUnderWay, progressOf, titleOf } from "../wording.js";

const PAGE = 50;
const TYPING_MS = 200;

export class RecordingList {
  jobs = [];
  #hooks;
  #count = PAGE;
  #latestRequest = 0;
  #isLoaded = false;
  #nodes = new Map(); // by id

  // `noteOf(job)` may give a state that only this tab knows.
  constructor(hooks) {
    this.#hooks = hooks;
    let timer;
    $("search").oninput = () => {
      clearTimeout(timer);
      this.#count = PAGE;
      timer = setTimeout(hooks.onQuery, TYPING_MS);
    };
    $("more-entries").onclick = () => {
      this.#count += PAGE;
      hooks.onQuery();
    };
  }

  get search() {
    return $("search").value.trim();
  }

  async load() {
    const own = ++this.#latestRequest;
    const { found, hasMore } = await jobs.list(this.search, this.#count);
    if (own !== this.#latestRequest) return;
    this.jobs = found;
    this.#isLoaded = true;
    $("more-entries").hidden = !hasMore;
  }

  // Shows a change at once. A reply that is still on its way may not have it.
  put(id, job) {
    this.#latestRequest++;
    const others = this.jobs.filter((other) => other.id !== id);
    this.jobs = job ? [job, ...others].sort((a, b) => b.id.localeCompare(a.id)) : others;
  }

  render(uploads, openId) {
    const entries = [...uploads, ...this.jobs];
    this.#nodes = new Map(entries.map((job) => [job.id, this.#nodes.get(job.id) ?? newNode()]));
    for (const job of entries) this.#fill(this.#nodes.get(job.id), job, job.id === openId);
    setChildren($("entries"), [...this.#nodes.values()]);
    $("no-entries").hidden = entries.length > 0 || !this.#isLoaded;
    setText(
      $("no-entries"),
      this.search ? "No recording has that in its title or text." : "Your recordings will be listed here.",
    );
  }

  #fill(node, job, isOpen) {
    const [link, remove] = node.children;
    const [name, state, bar] = link.children;
    const note = this.#hooks.noteOf(job);
    Object.assign(link, { href: `#${job.id}`, ariaCurrent: isOpen ? "page" : null });
    setText(name.firstChild, titleOf(job));
    setText(state, note ?? stateOf(job));
    state.classList.toggle("alarm", Boolean(note || job.status === "failed" || job.expires_at));
    bar.hidden = Boolean(note) || !["uploading", "running"].includes(job.status);
    bar.value = job.progress;
    remove.ariaLabel = `Delete ${titleOf(job)}`;
    remove.onclick = () => this.#hooks.onDelete(job);
  }
}

function newNode() {
  const name = element("span", { className: "name" }, element("bdi"));
  const parts = [name, element("span", { className: "muted" }), element("progress", { ariaHidden: true })];
  return element(
    "li",
    {},
    element("a", {}, ...parts),
    element("button", { className: "quiet", title: "Delete" }, icon("trash")),
  );
}

function stateOf(job) {
  if (isUnderWay(job)) return progressOf(job);
  if (job.status === "failed") return "Failed";
  if (job.expires_at) return `Kept until ${date(job.expires_at)}`;
  const length = job.status === "stopped" ? "Stopped early" : job.duration && clock(job.duration);
  return [date(job.created_at), length].filter(Boolean).join(" · ");
}
