// Stands in for jobs.js where the server has no jobs. Its transcripts cannot be edited, and last as long as the tab.
import { sentence } from "../wording.js";
import { RequestError, formOf, request } from "./http.js";

const LONG_PARAGRAPH_CHARACTERS = 400;
const SUBTITLES = ["srt", "vtt"];

const records = new Map(); // by id: { job, file, mediaUrl, textSoFar, result, work }
let queue = Promise.resolve();
let numAdded = 0;
let dictated = [];

function add(file, model) {
  const job = { id: `tab-${++numAdded}`, status: "queued", filename: file.name, model, progress: 0, warnings: [] };
  job.created_at = Date.now() / 1000;
  const record = { job, file, mediaUrl: URL.createObjectURL(file), textSoFar: "", work: new AbortController() };
  records.set(job.id, record);
  return record;
}

function find(id) {
  if (!records.has(id)) throw new RequestError("There is no such recording.", 404);
  return records.get(id);
}

async function transcribe(record, { task, ...fields }) {
  const { job, file, work } = record;
  if (work.signal.aborted) return;
  const extras = { stream: true, "timestamp_granularities[]": ["word", "segment"], "include[]": SUBTITLES };
  const options = { method: "POST", body: formOf({ ...fields, ...extras, file }), signal: work.signal };
  const start = performance.now();
  job.status = "running";
  try {
    const reply = await request(`v1/audio/${task === "translate" ? "translations" : "transcriptions"}`, options);
    for await (const frame of frames(reply)) {
      if (frame.error) throw new Error(sentence(frame.error.message));
      if (frame.type === "transcript.text.done") return finish(record, frame);
      record.textSoFar += frame.delta;
      job.progress = frame.progress;
      if (job.progress) job.seconds_left = ((performance.now() - start) / 1000) * (1 / job.progress - 1);
    }
    throw new Error("The connection broke off before the transcript was complete.");
  } catch (error) {
    if (work.signal.aborted) return;
    Object.assign(job, { status: record.textSoFar ? "stopped" : "failed", error: { message: error.message } });
  }
}

function finish(record, result) {
  record.result = result;
  Object.assign(record.job, { status: "completed", progress: 1 });
}

async function* frames(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function paragraphsOf(segments) {
  const paragraphs = [];
  let length = 0;
  for (const { speaker: label, start, text, words } of segments) {
    const speaker = label ? Number(label.slice("SPK".length)) : null;
    if (paragraphs.at(-1)?.speaker !== speaker || length >= LONG_PARAGRAPH_CHARACTERS) {
      paragraphs.push({ start, speaker, words: [] });
      length = 0;
    }
    length += text.length;
    let written = 0;
    for (const word of words) {
      // Only the text knows whether a space stands between two words.
      const end = Math.max(text.indexOf(word.word, written), written) + word.word.length;
      paragraphs.at(-1).words.push({ ...word, word: text.slice(written, end) });
      written = end;
    }
  }
  return paragraphs;
}

function wav(chunks, rate) {
  const bytes = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(rate, 2 * rate), Uint16Array.of(2, 16)];
  const header = ["RIFF", Uint32Array.of(36 + bytes), "WAVEfmt ", ...format, "data", Uint32Array.of(bytes)];
  return new File([...header, ...chunks], "Dictation.wav", { type: "audio/wav" });
}

export const jobsInTab = {
  areKept: false,
  formats: SUBTITLES,
  dictation: {
    path: "v1/realtime?intent=transcription",
    include: ["words", "segments", ...SUBTITLES],
    addAudio: (samples) => dictated.push(samples),
    // Returns the id of the new recording, if there is one. Without a `result`, the dictation was cut off.
    finish({ result, textSoFar, rate, model }) {
      const chunks = dictated;
      dictated = [];
      if (!chunks.length) return;
      const record = Object.assign(add(wav(chunks, rate), model), { textSoFar });
      if (result) finish(record, result);
      else record.job.status = "stopped";
      return record.job.id;
    },
  },

  get isEmpty() {
    return !records.size;
  },
  async list(search) {
    const matches = ({ job, textSoFar }) =>
      `${job.title ?? ""} ${job.filename} ${textSoFar}`.toLowerCase().includes(search.toLowerCase());
    return {
      found: [...records.values()]
        .filter(matches)
        .map(({ job }) => ({ ...job }))
        .reverse(),
      hasMore: false,
    };
  },
  async add(file, fields) {
    const record = add(file, fields.model);
    queue = queue.then(() => transcribe(record, fields));
    return { ...record.job };
  },
  get: async (id) => ({ ...find(id).job }),
  rename: async (id, title) => ({ ...Object.assign(find(id).job, { title }) }),
  async stop(id) {
    find(id).work.abort();
    return { ...Object.assign(find(id).job, { status: "stopped" }) };
  },
  async remove(id) {
    find(id).work.abort();
    URL.revokeObjectURL(find(id).mediaUrl);
    records.delete(id);
  },
  async text(id) {
    const { result, textSoFar } = find(id);
    const untimed = { start: 0, speaker: null, words: [{ word: textSoFar, start: 0, end: 0, probability: 1 }] };
    const paragraphs = result ? paragraphsOf(result.segments) : textSoFar ? [untimed] : [];
    const languages = result?.languages.map(({ code }) => code) ?? [];
    return { revision: null, paragraphs, speakers: [], languages, warnings: result?.warnings ?? [] };
  },
  mediaUrl: async (id) => find(id).mediaUrl,
  upload: async (id) => find(id).file,
  async result(id, { response_format: format }) {
    if (!find(id).result) throw new Error("Without its end, this transcript has no times. Download it as text.");
    return new Blob([find(id).result[format]]);
  },
  sound: () => Promise.reject(new Error("This browser cannot play that kind of file.")),
};
