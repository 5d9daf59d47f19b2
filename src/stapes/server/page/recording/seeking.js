// Finds the files in which a browser's jumps would miss their word.
const MAX_LENGTH_ERROR_SECONDS = 1;
// An MP3's index has a hundred entries, so a short one is exact enough.
const MIN_INEXACT_MP3_SECONDS = 30;
const ID3_HEADER_BYTES = 10;
const FIRST_FRAME_BYTES = 64;

async function bytesAt(url, start, count) {
  const reply = await fetch(url, { headers: { Range: `bytes=${start}-${start + count - 1}` } });
  return new Uint8Array(await reply.arrayBuffer());
}

const textOf = (bytes) => new TextDecoder("latin1").decode(bytes);

// `duration` is what the server has decoded, if that is known.
export async function seeksBadly(media, duration) {
  // The browser had to guess the length, as for its own recordings, so it will guess each place too.
  if (!Number.isFinite(media.duration)) return true;
  if (duration && Math.abs(media.duration - duration) > MAX_LENGTH_ERROR_SECONDS) return true;
  if (media.duration < MIN_INEXACT_MP3_SECONDS) return false;
  // In an MP3 of varying bit rate, a jump lands seconds away. Its first frame, after any tags, says that it is one.
  const header = await bytesAt(media.src, 0, ID3_HEADER_BYTES);
  const tagBytes = header.slice(6).reduce((size, byte) => 128 * size + byte, 0);
  const start = textOf(header).startsWith("ID3") ? ID3_HEADER_BYTES + tagBytes : 0;
  return /Xing|VBRI/.test(textOf(await bytesAt(media.src, start, FIRST_FRAME_BYTES)));
}
