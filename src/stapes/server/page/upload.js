// A file, through the transcription route's stream.

export function authorization(key) {
  return key ? { Authorization: `Bearer ${key}` } : {};
}

export async function transcribeFile(file, { key, ...fields }, view, signal) {
  const form = new FormData();
  for (const [name, value] of Object.entries({ ...fields, file, stream: true })) form.append(name, value);
  for (const value of ["word", "segment"]) form.append("timestamp_granularities[]", value);
  for (const value of ["srt", "vtt"]) form.append("include[]", value);

  const request = { method: "POST", body: form, headers: authorization(key), signal };
  const reply = await fetch("v1/audio/transcriptions", request).catch(() => {
    throw new Error("The file could not be sent. Is the server running?");
  });
  if (!reply.ok) throw await refusal(reply);
  for await (const frame of frames(reply)) {
    if (frame.error) throw new Error(frame.error.message);
    if (frame.type === "transcript.text.done") return frame;
    view.append(frame.delta);
  }
  throw new Error("The connection broke off before the transcript was complete.");
}

async function refusal(reply) {
  if (reply.status === 401) {
    return Object.assign(new Error("The access key is missing or wrong."), { needsKey: true });
  }
  const body = await reply.json().catch(() => ({}));
  return new Error(body.error?.message ?? `The server answered ${reply.status}.`);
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
