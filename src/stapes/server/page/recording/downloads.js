// A transcript as files. Text is written here, so that it can be saved even while the server is away.
import { $, ask, element, toast } from "../dom.js";
import { speakerName, startOf } from "../editor/paragraph.js";
import { recalled, remember } from "../preferences.js";
import { jobs } from "../server/jobs.js";
import { clock, titleOf } from "../wording.js";

// A download's address must outlive the click, since the browser reads it later.
const DOWNLOAD_LIFETIME_MS = 60_000;
const FORMATS = {
  srt: { label: "SubRip subtitles", extension: "srt" },
  vtt: { label: "WebVTT subtitles", extension: "vtt" },
  tsv: { label: "Table of sentences", extension: "tsv" },
  verbose_json: { label: "Words with times", extension: "json" },
};

function textOf({ paragraphs, speakers }, withTimes) {
  const written = paragraphs
    .filter(({ words }) => words.length)
    .map((paragraph) => {
      const time = withTimes ? `[${clock(startOf(paragraph))}] ` : "";
      const name = paragraph.speaker === null ? "" : `${speakerName(speakers, paragraph.speaker)}: `;
      return `${time}${name}${paragraph.text.trim()}\n`;
    });
  return written.join("\n");
}

export function fetchResult(id, format) {
  const extras = {
    srt: recalled("subtitles"),
    vtt: recalled("subtitles"),
    verbose_json: { timestamp_granularities: "word" },
  };
  return jobs.result(id, { response_format: format, ...extras[format] });
}

export function saveFrom(name, href) {
  element("a", { href, download: name }).click();
}

function saveAs(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  saveFrom(name, href);
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_LIFETIME_MS);
}

// The items of the menu. `saver` is null while the transcript cannot be edited.
export function downloadItems({ job, draft, saver, hasResult, onLayout }) {
  const saveText = (withTimes) => saveAs(`${titleOf(job)}.txt`, textOf(draft.version, withTimes));
  const fromServer = jobs.formats.map((format) => ({
    label: FORMATS[format].label,
    note: `.${FORMATS[format].extension}`,
    async run() {
      if (saver && !(await saver.save()))
        throw new Error("Your last changes are not saved yet, so only the text can be downloaded.");
      saveAs(`${titleOf(job)}.${FORMATS[format].extension}`, await fetchResult(job.id, format));
    },
  }));
  async function copy() {
    await navigator.clipboard.writeText(textOf(draft.version, false));
    toast("The text has been copied.");
  }
  return [
    { label: "Text", note: ".txt", run: () => saveText(false) },
    { label: "Text with times", note: ".txt", run: () => saveText(true) },
    ...(hasResult ? fromServer : []),
    null,
    Boolean(navigator.clipboard) && { label: "Copy the text", run: copy },
    jobs.areKept && { label: "Subtitle layout…", run: () => chooseLayout().then(onLayout) },
  ];
}

async function chooseLayout() {
  const fields = [...$("subtitle-layout").querySelectorAll("input")];
  for (const field of fields) field.value = recalled("subtitles")?.[field.name] ?? field.defaultValue;
  if (await ask($("subtitle-layout")))
    remember("subtitles", Object.fromEntries(fields.map((each) => [each.name, each.valueAsNumber])));
}
