// The microphone's samples, sent to a live session.
import { openSocket } from "../server/http.js";
import { jobs } from "../server/jobs.js";
import { sentence } from "../wording.js";

const TEXT = "conversation.item.input_audio_transcription";

// Listens until `events.stopped` resolves. Resolves to { result, error, rate }, with a result, an error or both.
export async function transcribeMicrophone(options, events) {
  const stream = await openMicrophone();
  const context = new AudioContext();
  const socket = openSocket(jobs.dictation.path);
  const outcome = { rate: context.sampleRate };
  let hasCommitted = false;
  const release = () => stream.getTracks().forEach((track) => track.stop());
  const send = (event) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(event));

  async function listen() {
    await context.audioWorklet.addModule("page/library/capture.js");
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const capture = new AudioWorkletNode(context, "capture", mono);
    capture.port.onmessage = ({ data: { samples, isLast } }) => {
      send({ type: "input_audio_buffer.append", audio: base64(samples) });
      events.onAudio(samples, context.sampleRate);
      hasCommitted = isLast;
      if (isLast) send({ type: "input_audio_buffer.commit" });
    };
    context.createMediaStreamSource(stream).connect(capture);
    events.onListening();
    const unplugged = new Promise((resolve) => (stream.getTracks()[0].onended = resolve));
    await Promise.race([events.stopped, unplugged]);
    events.onFinishing();
    capture.port.postMessage("stop");
    release();
  }

  outcome.error = await new Promise((end) => {
    socket.onclose = () => end("The connection to the server was lost.");
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.type === "session.created") send(sessionUpdate(context.sampleRate, options));
      else if (event.type === "session.updated") listen().catch((error) => end(error.message));
      else if (event.type === "dictation.created") events.onJob(event.job_id);
      else if (event.type === `${TEXT}.delta`) events.onText(event.delta);
      else if (event.type === `${TEXT}.tail`) events.onTail(event.tail);
      else if (event.type === "error") end(sentence(event.error.message));
      else if (event.type === `${TEXT}.completed`) {
        outcome.result = event;
        if (hasCommitted) end(null); // Otherwise the server has ended the session, and its reason comes next.
      }
    };
  });
  socket.onmessage = null;
  release();
  socket.close();
  await context.close();
  return outcome;
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only over HTTPS or on localhost.");
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: false, noiseSuppression: false } });
  } catch (error) {
    if (error.name === "NotAllowedError")
      throw new Error("Allow the microphone for this page, beside the browser's address.");
    throw new Error(`The microphone cannot be used: ${error.message}`);
  }
}

function sessionUpdate(rate, transcription) {
  const input = { format: { type: "audio/pcm", rate }, transcription, turn_detection: null };
  const include = ["tail", ...jobs.dictation.include];
  return { type: "session.update", session: { type: "transcription", audio: { input }, include } };
}

function base64(samples) {
  return btoa(Array.from(new Uint8Array(samples.buffer), (byte) => String.fromCharCode(byte)).join(""));
}
