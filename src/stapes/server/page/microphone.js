// The microphone, through the realtime route. Its samples are also kept, to be played back.
const TEXT = "conversation.item.input_audio_transcription";

export async function transcribeMicrophone({ key, ...options }, view, signal, events) {
  const stream = await openMicrophone();
  const context = new AudioContext();
  const socket = connect(key);
  const chunks = [];
  let hasCommitted = false;
  let early = null; // the result of a recording that the server has ended; its reason comes next
  const release = () => stream.getTracks().forEach((track) => track.stop());
  const send = (event) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(event));

  async function listen() {
    await context.audioWorklet.addModule("page/capture.js");
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const capture = new AudioWorkletNode(context, "capture", mono);
    capture.port.onmessage = ({ data: { samples, isLast } }) => {
      chunks.push(samples);
      send({ type: "input_audio_buffer.append", audio: base64(samples) });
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

  try {
    const result = await new Promise((resolve, reject) => {
      signal.throwIfAborted();
      signal.onabort = () => reject(signal.reason);
      socket.onclose = () => reject(new Error("The connection was refused or lost. Check the server and any access key."));
      socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        if (event.type === "session.created") send(sessionUpdate(context.sampleRate, options));
        else if (event.type === "session.updated") listen().catch(reject);
        else if (event.type === `${TEXT}.delta`) view.append(event.delta);
        else if (event.type === `${TEXT}.tail`) view.setTail(event.tail);
        else if (event.type === `${TEXT}.completed` && hasCommitted) resolve(event);
        else if (event.type === `${TEXT}.completed`) early = event;
        else if (event.type === "error" && early) resolve({ ...early, error: event.error.message });
        else if (event.type === "error") reject(new Error(event.error.message));
      };
    });
    return { ...result, audio: wav(chunks, context.sampleRate) };
  } finally {
    socket.onmessage = null;
    release();
    socket.close();
    context.close();
  }
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only over HTTPS or on localhost.");
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: false, noiseSuppression: false } });
  } catch (error) {
    throw new Error(`The microphone cannot be used: ${error.message}`);
  }
}

function connect(key) {
  const url = new URL("v1/realtime?intent=transcription", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  // A subprotocol's name may hold only some characters.
  const escaped = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, ["realtime", ...(key ? [`openai-insecure-api-key.${escaped}`] : [])]);
}

function sessionUpdate(rate, transcription) {
  const input = { format: { type: "audio/pcm", rate }, transcription, turn_detection: null };
  const include = ["tail", "words", "segments", "srt", "vtt"];
  return { type: "session.update", session: { type: "transcription", audio: { input }, include } };
}

function base64(samples) {
  return btoa(Array.from(new Uint8Array(samples.buffer), (byte) => String.fromCharCode(byte)).join(""));
}

function wav(chunks, rate) {
  const bytes = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(rate, 2 * rate), Uint16Array.of(2, 16)];
  const header = ["RIFF", Uint32Array.of(36 + bytes), "WAVEfmt ", ...format, "data", Uint32Array.of(bytes)];
  return new Blob([...header, ...chunks], { type: "audio/wav" });
}
