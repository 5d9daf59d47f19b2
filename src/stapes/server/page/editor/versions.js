// The differences between versions of a transcript: as changes for the server, and between two tabs.

// More goes in a further request, so that none passes the server's limits on a body.
const MAX_WORDS_IN_REQUEST = 5000;

// Any space before the first word is left out, as it is when a paragraph is read from the server.
const signature = ({ start, speaker, words }) =>
  JSON.stringify([
    start,
    speaker,
    words.map(({ word, start, end, probability }, index) => [index ? word : word.trimStart(), start, end, probability]),
  ]);
const areSame = (a, b) => a.length === b.length && a.every((item, index) => item === b[index]);
const areAlike = (a, b) => areSame(a.map(signature), b.map(signature));

export const isSameVersion = (a, b) => areSame(a.paragraphs, b.paragraphs) && areSame(a.speakers, b.speakers);
export const isLikeVersion = (a, b) => areAlike(a.paragraphs, b.paragraphs) && areSame(a.speakers, b.speakers);

// Returns the changes that lead from `saved` towards `wanted`, and the version that they reach.
export function changesTowards(saved, wanted) {
  const [before, after] = [saved.paragraphs, wanted.paragraphs];
  const [inBefore, inAfter] = [new Set(before), new Set(after)];
  const changes = [];
  let [i, j, numWords] = [0, 0, 0];
  while ((i < before.length || j < after.length) && numWords < MAX_WORDS_IN_REQUEST) {
    if (before[i] === after[j]) {
      [i, j] = [i + 1, j + 1];
      continue;
    }
    const isNew = j < after.length && !inBefore.has(after[j]);
    const removes = i < before.length && !(isNew && inAfter.has(before[i]));
    const added = isNew || !removes ? [after[j]] : [];
    changes.push({
      index: j,
      count: Number(removes),
      paragraphs: added.map(({ start, speaker, words }) => ({ start, speaker, words })),
    });
    numWords += 1 + (added[0]?.words.length ?? 0);
    [i, j] = [i + Number(removes), j + added.length];
  }
  return { changes, reached: { speakers: wanted.speakers, paragraphs: [...after.slice(0, j), ...before.slice(i)] } };
}

// `version`, with the very paragraphs of `known` wherever it has their like.
export function sharing(version, known) {
  const bySignature = new Map(known.paragraphs.map((paragraph) => [signature(paragraph), paragraph]));
  const shared = (paragraph) => {
    const own = bySignature.get(signature(paragraph));
    bySignature.delete(signature(paragraph));
    return own ?? paragraph;
  };
  return { ...version, paragraphs: version.paragraphs.map(shared) };
}

// Combines two versions that came from `base`. Where both changed the same thing, `winner` decides: "mine" or
// "theirs". Without a winner, that gives null.
export function merged(base, mine, theirs, winner) {
  let hasClash = false;
  function pick(original, own, other, areEqual) {
    if (areEqual(other, original)) return own;
    if (areEqual(own, original) || areEqual(own, other)) return other;
    hasClash = true;
    return winner === "mine" ? own : other;
  }

  const sides = [base, mine, theirs].map(({ paragraphs }) => paragraphs);
  const places = sides.map((side) => new Map(side.map((paragraph, index) => [paragraph, index])));
  const paragraphs = [];
  let starts = [0, 0, 0];
  // The paragraphs that neither has touched divide the rest into stretches, which are merged one by one.
  for (const anchor of [...base.paragraphs, null]) {
    const stops = sides.map((side, index) => (anchor ? places[index].get(anchor) : side.length));
    if (!stops.every((stop, index) => stop >= starts[index])) continue;
    const parts = sides.map((side, index) => side.slice(starts[index], stops[index]));
    const isInStep = parts.every((part) =>
      areSame(
        part.map(({ start }) => start),
        parts[0].map(({ start }) => start),
      ),
    );
    const stretches = isInStep ? parts[0].map((_, index) => parts.map((part) => [part[index]])) : [parts];
    paragraphs.push(...stretches.flatMap((stretch) => pick(...stretch, areAlike)), ...(anchor ? [anchor] : []));
    starts = stops.map((stop) => stop + 1);
  }
  const length = Math.max(mine.speakers.length, theirs.speakers.length);
  const nameAt = (index) => pick(...[base, mine, theirs].map(({ speakers }) => speakers[index] ?? ""), Object.is);
  const speakers = Array.from({ length }, (_, index) => nameAt(index));
  // Two speakers who were added at once have the same number, though they may be different people.
  hasClash ||=
    [mine, theirs].every((side) => side.speakers.length > base.speakers.length) &&
    !areSame(mine.speakers, theirs.speakers);
  return hasClash && !winner ? null : { paragraphs, speakers };
}
