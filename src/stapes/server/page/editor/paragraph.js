// A paragraph: { id, start, speaker, text, words, base }. It is never changed, so that versions can share it.
// Its words make up its text. `base` has them as they were before it was typed in, so that a word which is
// deleted and typed again gets its time back.
import { UNSPACED, cutAt, retimed } from "./timing.js";

// The model gave a doubtful word less than this probability.
const SURE = 0.5;
const ENDS_UNSPACED = new RegExp(`[${UNSPACED}\\u3000-\\u303f\\uff00-\\uffef]$`, "u");

let lastId = 0;

export function newParagraph({ start, speaker, words }, id = ++lastId) {
  const own = words.map((word, index) => (index ? word : { ...word, word: word.word.trimStart() }));
  return { id, start, speaker, words: own, base: own, text: own.map(({ word }) => word).join("") };
}

// What a transcript cannot hold becomes a space, so that every character keeps its place.
export const plain = (text) => text.toWellFormed().replace(/[\0-\x1f\x7f-\x9f\u2028\u2029]/g, " ");

export const startOf = (paragraph) => paragraph.words[0]?.start ?? paragraph.start;
export const endOf = (paragraph) => paragraph.words.at(-1)?.end ?? paragraph.start;

export function withText(paragraph, text, room) {
  const own = paragraph.base.length ? room : { ...room, start: Math.min(paragraph.start, room.end) };
  return { ...paragraph, text, words: retimed(paragraph.base, text, own) };
}

export const wordsIn = ({ words }, { from, to }) => cutAt(cutAt(words, to)[0], from)[1];

export function halves(paragraph, offset) {
  const [before, after] = cutAt(paragraph.words, offset);
  const second = newParagraph({ ...paragraph, start: after[0]?.start ?? endOf(paragraph), words: after });
  return [newParagraph({ ...paragraph, words: before }, paragraph.id), second];
}

export function joined(first, second) {
  const space = ENDS_UNSPACED.test(first.text) ? "" : " ";
  const following = second.words.map((word, index) =>
    index ? word : { ...word, word: space + word.word.trimStart() },
  );
  const leading = first.words.length || !second.words.length ? first : second;
  return newParagraph({ ...leading, words: [...first.words, ...following] }, first.id);
}

// Each word with its place in the text, as { word, from, to }.
export function placedWords({ words }) {
  let to = 0;
  return words.map((word) => {
    to += word.word.length;
    return { word, from: to - word.word.trimStart().length, to };
  });
}

export const isDoubtful = (word) => word.probability < SURE;

// Without their punctuation, so that typing over one leaves that alone.
export function doubtfulPlaces(paragraph) {
  return placedWords(paragraph)
    .filter(({ word }) => isDoubtful(word))
    .map(({ from, to }) => ({
      from,
      to: from + (paragraph.text.slice(from, to).replace(/\p{P}+$/u, "").length || to - from),
    }));
}

export const doubtAt = (paragraph, offset) =>
  placedWords(paragraph).findLast(({ word, from, to }) => isDoubtful(word) && from <= offset && offset <= to)?.word;

export function withSureWord(paragraph, sure) {
  const words = paragraph.words.map((word) => (word === sure ? { ...word, probability: 1 } : word));
  return { ...paragraph, words, base: words };
}

export function timeAt(paragraph, offset) {
  return placedWords(paragraph).findLast(({ from }) => from <= offset)?.word.start ?? startOf(paragraph);
}

export function speakerName(speakers, number) {
  return speakers[number] || `Speaker ${String.fromCharCode(65 + (number % 26)).repeat(1 + number / 26)}`;
}
