
const WHITESPACE_NAMES = { " ": "space", "\n": "new line", "\t": "tab" };
/** The page's elements, by id. */
const ui = new Proxy({}, { get: (_, id) => document.getElementById(id) });

/** Text from the model or the user enters the page as text nodes, and never as markup. */
function appendElement(parent, tag, text = "", attributes = {}) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}
