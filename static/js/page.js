// Behavior that every page shares. It runs before the first paint, so the saved theme applies without a flash.

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? systemTheme) === "dark" ? "light" : "dark";
  localStorage.theme = root.dataset.theme;
  if (root.dataset.theme === systemTheme) {
    delete localStorage.theme;
    delete root.dataset.theme;
  }
  document.dispatchEvent(new Event("themechange"));
}

async function copyToClipboard(button) {
  const source = document.querySelector(button.dataset.copy);
  getSelection().selectAllChildren(source);
  if (!navigator.clipboard) return; // unavailable over plain HTTP, where the text stays selected
  const label = (button.dataset.label ??= button.textContent);
  await navigator.clipboard.writeText(source.value ?? source.textContent);
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = label), 1500);
}

function closeMenus(activeElement) {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(activeElement);
}

document.addEventListener("click", ({ target }) => {
  closeMenus(target);
  if (target.closest("[data-switch-theme]")) switchTheme();
  if (target.closest("[data-print]")) print();
  if (target.closest("[data-copy]")) copyToClipboard(target.closest("[data-copy]"));
});

document.addEventListener("keydown", ({ key, target }) => {
  if (key !== "Escape") return;
  target.closest(".menu")?.querySelector("summary").focus();
  closeMenus(null);
});

document.addEventListener("submit", (event) => {
  const message = event.target.dataset.confirm;
  if (message && !confirm(message)) event.preventDefault();
});

// Bring the first error into view, and focus it or its field. This follows the browser's scroll to the URL's fragment.
addEventListener("pageshow", ({ persisted }) => {
  const error = document.querySelector("main [role=alert]");
  if (!error || persisted) return;
  for (const details of document.querySelectorAll("details:has([role=alert])")) details.open = true;
  const control = error.closest(".field")?.querySelector("input, select, textarea");
  if (!control) error.tabIndex = -1;
  (control ?? error).focus({ preventScroll: true });
  error.scrollIntoView({ block: "center" });
  document.title = `Error: ${document.title}`;
});

// A field in a closed <details> cannot show the browser's own validation message.
document.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);

document.addEventListener("change", ({ target }) => {
  // Clear `since` and `until`, which would take precedence over the selected period.
  if (target.name === "period") {
    for (const input of target.form.querySelectorAll("[type=datetime-local]")) input.value = "";
  }
  if (target.matches("[data-autosubmit] :is(select, [type=checkbox])")) target.form.requestSubmit();
});

// Omit empty filters from the URL.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.getAttribute("method") !== "get") return;
  const entries = [...formData];
  for (const [name] of entries) formData.delete(name); // this deletes every value of a repeated name
  for (const [name, value] of entries) if (value !== "") formData.append(name, value);
}, true);

// The Back button would restore each filter's last value, which belongs to the page that the filter led to.
addEventListener("pageshow", ({ persisted }) => {
  for (const form of document.querySelectorAll("form[method=get]")) {
    form.autocomplete = "off";
    if (persisted) form.reset();
  }
});

const POLL_TIMEOUT_MS = 10_000;
const POLL_STATE_LABELS = { paused: "Updates paused", failed: "Not updating. Retrying…" };
let focusBeforePoll;

function isPoll(element) {
  return element?.matches("[hx-trigger^=every]");
}

// Make every .live label say whether the page is being updated. `state` is "paused", "failed" or undefined.
function showPollState(state) {
  if (state) root.dataset.poll = state;
  else delete root.dataset.poll;
  for (const label of document.querySelectorAll(".live")) {
    label.dataset.label ??= label.textContent;
    const text = POLL_STATE_LABELS[state] ?? label.dataset.label;
    if (label.textContent !== text) label.textContent = text;
  }
}

// Return the controls of the polled element that have the same target or action as `control`.
function findEqualControls(control) {
  const getKey = (element) => element.getAttribute("href") ?? element.dataset.copy ?? element.textContent;
  return [...document.querySelectorAll(`#live ${control.tagName}`)].filter((other) => getKey(other) === getKey(control));
}

document.addEventListener("htmx:configRequest", ({ detail }) => {
  if (isPoll(detail.elt)) detail.timeout = POLL_TIMEOUT_MS;
});

// Skip a poll while the tab is hidden, or while the polled element has a selection or an open menu.
document.addEventListener("htmx:beforeRequest", (event) => {
  const element = event.detail.elt;
  if (!element.matches("#live")) return;
  const hasSelection = !getSelection().isCollapsed && getSelection().containsNode(element, true);
  if (document.hidden || hasSelection || element.querySelector(".menu[open]")) {
    event.preventDefault();
    showPollState("paused");
  }
});

document.addEventListener("htmx:afterRequest", ({ detail }) => {
  if (isPoll(detail.requestConfig?.elt)) showPollState(detail.successful ? undefined : "failed");
});

// A poll replaces the focused control, so the focus moves to its replacement.
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  const control = document.activeElement;
  const isReplaced = detail.target.id === "live" && detail.target.contains(control);
  focusBeforePoll = isReplaced ? { control, index: findEqualControls(control).indexOf(control) } : undefined;
});

document.addEventListener("htmx:afterSwap", () => {
  if (!focusBeforePoll || focusBeforePoll.control.isConnected) return;
  const replacements = findEqualControls(focusBeforePoll.control);
  (replacements[focusBeforePoll.index] ?? replacements[0])?.focus({ preventScroll: true });
  focusBeforePoll = undefined;
});

// If the session has expired, reload the page, so that the login page is not swapped into one element.
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (new URL(detail.xhr.responseURL).pathname !== "/login") return;
  detail.shouldSwap = false;
  location.reload();
});
