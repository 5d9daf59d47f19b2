// Requests to the server, with the key. Addresses are relative, since a proxy may serve the page under a path.
import { sentence } from "../wording.js";

const UNREACHABLE = "The server cannot be reached.";

export const credentials = { key: () => "", onRefused: () => {} };

// Its `status` is 0 if no answer came.
export class RequestError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return [0, 401, 408, 429].includes(this.status) || (this.status >= 500 && this.status !== 507);
  }
}

function authorization() {
  // A header holds bytes, so a key beyond ASCII goes as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(credentials.key()));
  return key ? { Authorization: `Bearer ${key}` } : {};
}

function refusal(status, body) {
  if (status !== 401)
    return new RequestError(sentence(body?.error?.message ?? `the server answered ${status}`), status);
  credentials.onRefused();
  return new RequestError("The access key is missing or wrong.", status);
}

export async function request(path, { json, ...options } = {}) {
  const headers = authorization();
  if (json) {
    headers["Content-Type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
  }
  const reply = await fetch(path, { ...options, headers, cache: "no-store" }).catch(unreachable);
  if (!reply.ok) throw refusal(reply.status, await reply.json().catch(() => null));
  return reply;
}

export const requestJson = async (path, options) => (await request(path, options)).json().catch(unreachable);
export const requestBlob = async (path, options) => (await request(path, options)).blob().catch(unreachable);

function unreachable() {
  throw new RequestError(UNREACHABLE);
}

export function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) for (const each of [value].flat()) form.append(name, each);
  return form;
}

// Unlike fetch, this tells how much has been sent.
export function sendForm(path, fields, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const xhr = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    xhr.open("POST", path);
    for (const header of Object.entries(authorization())) xhr.setRequestHeader(...header);
    xhr.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    xhr.onload = () => (xhr.status === 200 ? resolve(xhr.response) : reject(refusal(xhr.status, xhr.response)));
    xhr.onerror = xhr.onabort = () =>
      reject(new RequestError("The file could not be sent. The server may be down, or the file unreadable."));
    signal.onabort = () => xhr.abort();
    xhr.send(formOf(fields));
  });
}

export function openSocket(path) {
  const url = new URL(path, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  // A subprotocol's name may hold only some characters.
  const key = encodeURIComponent(credentials.key()).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, ["realtime", ...(key ? [`openai-insecure-api-key.${key}`] : [])]);
}
