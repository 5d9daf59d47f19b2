// What the browser remembers between visits. Where it may store nothing, the page works without.

export function recalled(name, place = "localStorage") {
  try {
    return JSON.parse(window[place].getItem(`stapes.${name}`));
  } catch {
    return null;
  }
}

export function remember(name, value, place = "localStorage") {
  try {
    if (value === null) window[place].removeItem(`stapes.${name}`);
    else window[place].setItem(`stapes.${name}`, JSON.stringify(value));
  } catch {
    // The value still holds until the page is closed.
  }
}
