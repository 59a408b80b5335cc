// Building the page's elements. Every string becomes a text node, so nothing from a visitor or a model is read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const result = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) result.setAttribute(name, value);
  result.append(...children);
  return result;
}

export function button(attributes, onClick, ...children) {
  const result = element("button", { type: "button", ...attributes }, ...children);
  result.addEventListener("click", onClick);
  return result;
}

/** `icon` names a class of page.css. */
export function iconButton(icon, label, onClick) {
  return button({ class: `quiet icon ${icon}`, "aria-label": label, title: label }, onClick);
}

/** Add a dismissible message to `notices`. */
export function notify(notices, text) {
  const notice = element("div", { class: "notice" }, element("p", {}, text));
  notice.append(iconButton("close", "Dismiss", () => notice.remove()));
  notices.append(notice);
}

/** Enter submits the form of `textarea`, unless it has Shift or confirms a word in an input method. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends the composition before this event, and marks it only by the key code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export const listOf = (words, type = "conjunction") => new Intl.ListFormat("en-GB", { type }).format(words);

/** Keep the end of `content` in view while it grows or `scroller` shrinks, unless the visitor has scrolled up. */
export function followEnd(scroller, content) {
  let isFollowing = true;
  let top = 0;
  scroller.addEventListener("scroll", () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    isFollowing = isAtEnd || (isFollowing && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  const observer = new ResizeObserver(() => isFollowing && scroller.scrollTo(0, scroller.scrollHeight));
  observer.observe(scroller);
  observer.observe(content);
}
