// Makes and updates elements. Strings only ever become text nodes.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes] Functions are handlers; `data-key` tells siblings apart across updates.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value || value === 0 || value === "") element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children @returns {Node[]} */
function nodes(children) {
  const shown = children.flat().filter((child) => child || child === 0);
  return shown.map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

/**
 * Makes `parent` hold `children` by changing only what differs, so that focus, selection and scrolling stay.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, ...children) {
  const wanted = nodes(children);
  /** @type {Map<string, Node[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    const alike = spare.get(identity(node));
    if (alike) alike.push(node);
    else spare.set(identity(node), [node]);
  }
  const placed = wanted.map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    return old ? adopt(old, fresh) : fresh;
  });
  for (const node of [...spare.values()].flat()) parent.removeChild(node);
  let next = parent.firstChild;
  for (const node of placed) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} node */
function identity(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key")}` : node.nodeName;
}

/** @param {Node} old @param {Node} fresh */
function adopt(old, fresh) {
  if (old instanceof Element && fresh instanceof Element) {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick;
    update(old, [...fresh.childNodes]);
  } else if (old.nodeValue !== fresh.nodeValue) {
    old.nodeValue = fresh.nodeValue;
  }
  return old;
}

/** Runs `change`, and keeps `box` scrolled to its end if it was. @param {Element} box @param {() => void} change */
export function keepingAtEnd(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

/** An element of index.html. @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}
