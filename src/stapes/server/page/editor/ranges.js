// Between places in a paragraph's text and the browser's ranges.

function pointAt(field, offset) {
  const walker = document.createTreeWalker(field, NodeFilter.SHOW_TEXT);
  let last = [field, 0];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (offset <= node.length) return [node, offset];
    offset -= node.length;
    last = [node, node.length];
  }
  return last;
}

export function rangeOf(field, { from, to = from }) {
  const range = new Range();
  range.setStart(...pointAt(field, from));
  range.setEnd(...pointAt(field, to));
  return range;
}

// The selection as { from, to }, or null if it is not in this field.
export function selectionIn(field) {
  const selected = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
  if (!selected || !field.contains(selected.commonAncestorContainer)) return null;
  const before = new Range();
  before.setStart(field, 0);
  before.setEnd(selected.startContainer, selected.startOffset);
  const from = before.toString().length;
  return { from, to: from + selected.toString().length };
}

export function select(field, place) {
  const { startContainer, startOffset, endContainer, endOffset } = rangeOf(field, place);
  getSelection().setBaseAndExtent(startContainer, startOffset, endContainer, endOffset);
}

export function boxOf(field, place) {
  return rangeOf(field, place).getClientRects()[0] ?? field.getBoundingClientRect();
}

// Marks are drawn over the text and add no elements to it, so they cannot disturb typing or an input method.
export function mark(name, ranges) {
  CSS.highlights?.set(name, new Highlight(...ranges));
}
