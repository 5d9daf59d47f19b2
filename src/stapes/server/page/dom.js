// Making elements, and the page's one menu and its passing messages. Strings only ever become text.
const TOAST_MS = 6000;
const MAX_TOASTS = 3;
const MENU_MARGIN = 8;

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  return svg;
}

// Writing the same text again would move the cursor, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Makes `nodes` the children of `parent`. One that stays is not moved, which would take away its focus.
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index]));
}

// Resolves to the value of the button that closed the dialog, or to "".
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

export function toast(text, link) {
  const node = element("div", {}, element("span", {}, text), link && element("a", { href: link }, "Open"));
  setChildren($("toast"), [...$("toast").children, node].slice(-MAX_TOASTS));
  setTimeout(() => node.remove(), TOAST_MS);
}

// Each item is { label, run, note?, isChecked? }, null for a dividing line, or false to be left out.
export function showMenu(anchor, items) {
  const menu = $("menu");
  const buttons = [];
  const nodeOf = (item) => {
    if (!item) return element("hr");
    const role = "isChecked" in item ? { role: "menuitemradio", ariaChecked: item.isChecked } : { role: "menuitem" };
    const note = item.note && element("span", { className: "muted" }, item.note);
    const button = element("button", { ...role, tabIndex: -1 }, element("bdi", {}, item.label), note);
    button.onclick = async () => {
      menu.hidePopover();
      anchor.focus();
      await Promise.resolve()
        .then(item.run)
        .catch((error) => toast(error.message));
    };
    buttons.push(button);
    return button;
  };
  menu.replaceChildren(...items.filter((item) => item !== false).map(nodeOf));
  menu.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) buttons.at((buttons.indexOf(event.target) + step) % buttons.length).focus();
    else if (event.key === "Tab") menu.hidePopover();
    else return;
    event.preventDefault();
  };
  menu.showPopover();
  const { left, right, top, bottom } = anchor.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = menu;
  const x = left + width < innerWidth - MENU_MARGIN ? left : right - width;
  const y = bottom + height < innerHeight - MENU_MARGIN ? bottom + 4 : top - height - 4;
  Object.assign(menu.style, { left: `${Math.max(x, MENU_MARGIN)}px`, top: `${Math.max(y, MENU_MARGIN)}px` });
  buttons[0].focus();
}
