// The words of a corrected text, with the times of those that they match or replace.

// Scripts without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Chinese characters. As in speech/words.py.
export const UNSPACED =
  "\\u0e00-\\u109f\\u1780-\\u17ff\\u3040-\\u30ff\\u3400-\\u9fff\\uf900-\\ufaff\\u{20000}-\\u{3ffff}";
const SPACED = `[^\\s${UNSPACED}]`;
// In those scripts no space follows a comma or a full stop either, even before digits or Latin letters.
const STOP = "[、。，：；！？]";
const CLOSING = "[^\\P{P}\\p{Ps}\\p{Pi}¿¡]";
const PIECE = new RegExp(`\\s*(?:(?:[${UNSPACED}]\\p{M}*|${SPACED}*?${STOP})${CLOSING}*|${SPACED}+)`, "gu");
const OPENING = /^\s*[\p{Ps}\p{Pi}¿¡]/u;
// The most that a new word takes of the pause in which it was put.
const NEW_WORD_SECONDS = 0.4;

const lettersOf = (text) => text.replace(/[^\p{L}\p{N}\p{M}]/gu, "").toLowerCase();
const rounded = (seconds) => Math.round(seconds * 1000) / 1000;

// Words, or single characters where there are no spaces, each with its punctuation and the space before it.
function split(text) {
  const pieces = [];
  let awaitsLetters = false;
  for (const piece of text.match(PIECE) ?? []) {
    const isSpoken = Boolean(lettersOf(piece));
    const opens = !pieces.length || (!awaitsLetters && (isSpoken || OPENING.test(piece)));
    if (opens) pieces.push(piece);
    else pieces[pieces.length - 1] += piece;
    awaitsLetters = !isSpoken && (opens || awaitsLetters);
  }
  return pieces;
}

// Divides the time from `start` to `end` among texts, by their lengths.
function spread(texts, start, end) {
  const total = texts.reduce((sum, text) => sum + text.trim().length, 0);
  let done = 0;
  const now = () => rounded(start + ((end - start) * done) / total);
  return texts.map((word) => {
    const begin = now();
    done += word.trim().length;
    return { word, start: begin, end: now(), probability: 1 };
  });
}

// For each of `after`, the index of the equal item of `before` in their longest common subsequence, or -1.
function matches(before, after) {
  const lengths = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1; j >= 0; j--) {
      const diagonal = before[i] === after[j] ? lengths[i + 1][j + 1] + 1 : 0;
      lengths[i][j] = Math.max(diagonal, lengths[i + 1][j], lengths[i][j + 1]);
    }
  }
  const found = after.map(() => -1);
  for (let i = 0, j = 0; i < before.length && j < after.length;) {
    // Where it costs nothing, a word replaces the one in its place, and does not match a like one nearby.
    const isReplaced = before.length - i === after.length - j && lengths[i + 1][j + 1] === lengths[i][j];
    if (before[i] === after[j]) found[j++] = i++;
    else if (isReplaced) [i, j] = [i + 1, j + 1];
    else if (lengths[i + 1][j] >= lengths[i][j + 1]) i++;
    else j++;
  }
  return found;
}

// `room` is the { start, end } that words may take which have none to replace.
export function retimed(words, text, room) {
  const old = words.flatMap((source) =>
    spread(split(source.word), source.start, source.end).map((piece) => ({ ...piece, source })),
  );
  const texts = split(text);
  const found = matches(
    old.map(({ word }) => lettersOf(word)),
    texts.map(lettersOf),
  );
  const result = [];
  let [nextOld, nextNew] = [0, 0];
  for (const [index, match] of [...found, old.length].entries()) {
    if (match < 0) continue;
    const gap = { after: old[nextOld - 1]?.end, before: old[match]?.start };
    result.push(...replacing(old.slice(nextOld, match), texts.slice(nextNew, index), gap, room));
    if (index < texts.length) {
      const { word, start, end, source } = old[match];
      const probability = word.trim() === texts[index].trim() ? source.probability : 1;
      const last = result.at(-1);
      // The pieces of one word are put together again.
      if (last?.source === source && !/^\s/.test(texts[index]))
        Object.assign(last, { word: last.word + texts[index], end });
      else result.push({ word: texts[index], start, end, probability, source });
    }
    [nextOld, nextNew] = [match + 1, index + 1];
  }
  return result.map(({ source, ...word }) => word);
}

function replacing(old, texts, { after, before }, room) {
  if (old.length === texts.length)
    return old.map(({ start, end }, i) => ({ word: texts[i], start, end, probability: 1 }));
  if (old.length) return spread(texts, old[0].start, Math.max(old[0].start, old.at(-1).end));
  const needed = NEW_WORD_SECONDS * texts.length;
  if (after === undefined && before !== undefined) {
    return spread(texts, Math.min(Math.max(room.start, before - needed), before), before);
  }
  const start = after ?? room.start;
  return spread(texts, start, Math.max(start, Math.min(before ?? room.end, start + needed)));
}

// The words before and after a place in their text. A word that is cut in two shares its time.
export function cutAt(words, offset) {
  const [before, after] = [[], []];
  for (const word of words) {
    const parts = [word.word.slice(0, Math.max(offset, 0)), word.word.slice(Math.max(offset, 0))];
    offset -= word.word.length;
    if (!parts[0].trim()) after.push(word);
    else if (!parts[1].trim()) before.push(word);
    else spread(parts, word.start, word.end).forEach((half, side) => [before, after][side].push(half));
  }
  return [before, after];
}
