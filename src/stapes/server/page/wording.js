// Times, jobs and languages as people read them.
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/gu;
const ALMOST_DONE = 0.99;
const languageNames = new Intl.DisplayNames("en", { type: "language" });

export function clock(seconds) {
  const whole = Math.floor(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const padded = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(whole % 60)}`;
}

export function date(unixSeconds) {
  const when = new Date(unixSeconds * 1000);
  const year = when.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return when.toLocaleString("en-GB", { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
}

export function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

export function languageName(code) {
  return /^[a-z]{2,3}$/.test(code) ? languageNames.of(code) : code;
}

// By most of its letters, since an Arabic sentence may well begin with a Latin name. Null if it has none.
export function directionOf(text) {
  const letters = text.match(/\p{L}/gu)?.length;
  if (!letters) return null;
  return 2 * (text.match(RIGHT_TO_LEFT)?.length ?? 0) > letters ? "rtl" : "ltr";
}

export function titleOf(job) {
  return job.title || job.filename.replace(/(?<=.)\.\w{1,5}$/, "") || "Untitled";
}

export function isUnderWay(job) {
  return ["waiting", "uploading", "queued", "running"].includes(job.status);
}

export const isFinishing = (job) => job.status === "running" && job.progress >= ALMOST_DONE;

// The time left is that of the text. Speakers are told apart after it.
export function progressOf(job, awaitsSpeakers = false) {
  const percent = `${Math.floor(100 * job.progress)}%`;
  if (job.status === "waiting") return "Waiting to upload";
  if (job.status === "uploading") return `Uploading, ${percent}`;
  if (job.status === "queued") return "In the queue";
  if (isFinishing(job)) return awaitsSpeakers ? "Telling the speakers apart" : "Finishing";
  if (job.seconds_left == null) return `Transcribing, ${percent}`;
  return `${percent} done, ${timeLeft(job.seconds_left)} left${awaitsSpeakers ? ", and then the speakers" : ""}`;
}

function timeLeft(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 8) return "a few seconds";
  if (seconds < 55) return `about ${5 * Math.round(seconds / 5)} s`;
  return minutes < 60 ? `about ${minutes} min` : `about ${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
