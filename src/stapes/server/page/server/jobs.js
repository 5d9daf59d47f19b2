// The recordings, which are the server's jobs.
import { requestBlob, requestJson, sendForm } from "./http.js";
import { jobsInTab } from "./jobs_in_tab.js";

const JOBS = "v1/audio/jobs";
const MAX_PAGE = 1000;

const pathOf = (id, rest = "") => `${JOBS}/${encodeURIComponent(id)}${rest}`;

const jobsOnServer = {
  areKept: true,
  formats: ["srt", "vtt", "tsv", "verbose_json"],
  dictation: { path: "v1/audio/dictation", include: [], addAudio() {}, finish() {} },

  async list(search, count) {
    const found = [];
    let page = { has_more: true, last_id: "" };
    while (page.has_more && found.length < count) {
      const limit = Math.min(count - found.length, MAX_PAGE);
      page = await requestJson(`${JOBS}?${new URLSearchParams({ search, limit, after: page.last_id })}`);
      found.push(...page.data);
    }
    return { found: found.filter(({ status }) => status !== "cancelled"), hasMore: page.has_more };
  },
  add: (file, fields, onProgress, signal) => sendForm(JOBS, { ...fields, file }, onProgress, signal),
  get: (id) => requestJson(pathOf(id)),
  rename: (id, title) => requestJson(pathOf(id), { json: { title }, keepalive: true }),
  stop: (id) => requestJson(pathOf(id, "/stop"), { method: "POST" }),
  remove: (id) => requestJson(pathOf(id), { method: "DELETE" }),
  text: (id) => requestJson(pathOf(id, "/paragraphs")),
  mediaUrl: async (id) => `v1/audio/upload?ticket=${(await requestJson(pathOf(id, "/ticket"))).ticket}`,
  upload: async (id) => requestBlob(await jobsOnServer.mediaUrl(id)),
  edit: (id, json) => requestJson(pathOf(id, "/paragraphs"), { json }),
  result: (id, query) => requestBlob(pathOf(id, `/result?${new URLSearchParams(query)}`)),
  sound: (id, signal) => requestBlob(pathOf(id, "/audio"), { signal }),
};

export let jobs = jobsOnServer;

// A server under Ray, or without a data folder, has no jobs.
export async function chooseJobs() {
  try {
    await jobsOnServer.list("", 1);
    jobs = jobsOnServer;
  } catch (error) {
    if (!error.message.startsWith("This server takes no jobs")) throw error;
    jobs = jobsInTab;
  }
}
