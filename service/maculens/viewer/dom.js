// Elements are built from text nodes and attributes, so no file name or reply becomes markup.

export const $ = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Says what is going on, and then why it failed, if it did. */
export async function report(doing, task) {
  const say = (text, failed = false) => {
    $("message").textContent = text;
    $("message").classList.toggle("failure", failed);
  };
  say(doing);
  try {
    const outcome = await task();
    say("");
    return outcome;
  } catch (error) {
    say(`That failed. ${error.message}`, true);
  }
}
