// Renders the waterfall that tracker/dashboard/waterfall.py lays out. Only the rows near the viewport are in the DOM.
// A row is a step or a group of steps. In a long run, the server sends a row's children only when it is selected.

const ROW_HEIGHT_PX = 28; // the height of .step in timeline.css
const OVERSCAN_ROW_COUNT = 12;
const PAGE_ROW_COUNT = 20;
const PANEL_DEBOUNCE_MS = 50;
const STATUS_BADGES = {
  error: { label: "Failed", cssClass: "error" },
  stopped: { label: "Stopped", cssClass: "warning" },
  abandoned: { label: "Abandoned", cssClass: "warning" },
  cancelled: { label: "Cancelled", cssClass: "" },
  running: { label: "Running", cssClass: "info" },
};

const tree = document.getElementById("steps");
const panel = document.getElementById("panel");
const rowContainer = tree.firstElementChild;
const nextFailureButton = document.getElementById("next-failure");
const collapseAllButton = document.getElementById("collapse-all");

const isCollapsedByKey = new Map(); // by default, only groups are collapsed
let steps = []; // in preorder, so a step's descendants directly follow it
let visibleSteps = []; // the steps that have no collapsed ancestor
let selectedStep;
let panelTimer;

// Convert the columnar JSON of `_build_columns` to one object per step.
function parseSteps() {
  const columns = JSON.parse(document.getElementById("step-columns").textContent);
  const fieldNames = Object.keys(columns);
  return columns.spanId.map((spanId, index) => {
    const step = { index, key: columns.groupId[index] || spanId };
    for (const name of fieldNames) step[name] = columns[name][index];
    return step;
  });
}

function findStep(key) {
  return steps.find((step) => step.key === key);
}

// Read the steps from the page. Keep the selection, or select the group that it has been folded into.
// After a poll, keep following the end if it was in view.
function loadSteps() {
  const previousSelection = selectedStep;
  const isEndInView = tree.scrollTop + tree.clientHeight >= tree.scrollHeight - ROW_HEIGHT_PX;
  const isFollowing = previousSelection && isEndInView && !tree.ariaBusy;
  const spanId = previousSelection?.spanId ?? tree.dataset.selected;
  steps = parseSteps();
  selectedStep = findStep(previousSelection?.key) ?? findStep(spanId) ?? steps[0];
  if (previousSelection || !("unfold" in tree.dataset)) {
    const foldedGroup = getAncestors(selectedStep).find(isCollapsed);
    if (foldedGroup) selectedStep = foldedGroup;
    if (selectedStep.groupId) selectedStep.spanId = spanId; // the panel keeps its step
  }
  nextFailureButton.hidden = !steps.some(({ failureCount }) => failureCount);
  updateVisibleSteps();
  if (isFollowing) tree.scrollTop = tree.scrollHeight;
  if (previousSelection?.status === "running" && selectedStep.status !== "running") loadPanel();
}

// Request the rows around the step `spanId`, and call `onLoad` when they are in `steps`.
async function fetchSteps(spanId, onLoad) {
  const options = { source: tree, target: "#live", swap: "outerHTML settle:0ms", headers: { "HX-Trigger": "live" } };
  tree.ariaBusy = "true";
  try {
    await htmx.ajax("GET", `${location.pathname}?step=${spanId}`, options);
    onLoad();
  } finally {
    tree.ariaBusy = null;
  }
}

// Discard a poll that started before other rows were selected or requested, because it may lack them.
function discardStalePoll({ detail }) {
  const { elt, parameters } = detail.requestConfig;
  const isStale = !elt.isConnected || tree.ariaBusy || parameters.step !== selectedStep.spanId;
  if (elt.id === "live" && isStale) detail.shouldSwap = false;
}

function isUnloaded(step) {
  return step.hasChildren && !step.descendantCount;
}

function isCollapsed(step) {
  return isUnloaded(step) || (isCollapsedByKey.get(step.key) ?? Boolean(step.groupId));
}

function getAncestors(step) {
  return steps.filter(({ index, descendantCount }) => index < step.index && step.index <= index + descendantCount);
}

function hasCollapsedStep() {
  return steps.some(({ key, groupId }) => !groupId && isCollapsedByKey.get(key));
}

function updateVisibleSteps() {
  visibleSteps = [];
  for (let index = 0; index < steps.length; index++) {
    const step = steps[index];
    visibleSteps.push(step);
    if (isCollapsed(step)) index += step.descendantCount;
  }
  rowContainer.style.height = `${visibleSteps.length * ROW_HEIGHT_PX}px`;
  collapseAllButton.textContent = hasCollapsedStep() ? "Expand all" : "Collapse all";
  renderRows();
}

function createSpan(className, ...children) {
  const element = Object.assign(document.createElement("span"), { className });
  element.append(...children); // a string becomes a text node, never markup
  return element;
}

function createRow(step, rowIndex) {
  const nameCell = createSpan("name", createSpan("toggle"), createSpan("kind"), createSpan("truncate", step.name));
  const badge = STATUS_BADGES[step.status];
  if (badge) nameCell.append(createSpan(`badge ${badge.cssClass}`, badge.label));
  if (step.cycleCount) nameCell.append(createSpan("badge info", `×${step.cycleCount.toLocaleString("en")}`));
  if (step.groupId && step.failureCount) {
    nameCell.append(createSpan("badge error desktop-only", `${step.failureCount.toLocaleString("en")} failed`));
  }
  if (step.isResumed) nameCell.append(createSpan("badge info", "Resumed here"));
  if (step.isDuplicate) nameCell.append(createSpan("badge", "Not counted"));

  const row = document.createElement("div");
  row.append(
    nameCell,
    createSpan("track", createSpan("bar")),
    createSpan("num muted desktop-only", step.duration),
    createSpan("num desktop-only", step.tokens),
    createSpan("num", step.cost),
  );
  row.id = `step-${step.key}`;
  row.title = step.name;
  row.className = `timeline-row step is-${step.kind} is-${step.status}`;
  row.classList.toggle("contains-failure", step.failureCount > 0);
  row.classList.toggle("duplicate", step.isDuplicate);
  row.dataset.index = step.index;
  row.style.top = `${rowIndex * ROW_HEIGHT_PX}px`;
  row.style.setProperty("--depth", step.depth);
  row.style.setProperty("--bar-start", step.barStart);
  row.style.setProperty("--bar-width", step.barWidth);
  row.style.setProperty("--color", step.color);
  row.setAttribute("role", "treeitem");
  row.setAttribute("aria-level", step.depth + 1);
  row.setAttribute("aria-selected", step === selectedStep);
  if (step.hasChildren) row.setAttribute("aria-expanded", !isCollapsed(step));
  return row;
}

function renderRows() {
  const firstIndex = Math.max(0, Math.floor(tree.scrollTop / ROW_HEIGHT_PX) - OVERSCAN_ROW_COUNT);
  const rowCount = Math.ceil(tree.clientHeight / ROW_HEIGHT_PX) + 2 * OVERSCAN_ROW_COUNT;
  const renderedSteps = visibleSteps.slice(firstIndex, firstIndex + rowCount);
  rowContainer.replaceChildren(...renderedSteps.map((step, offset) => createRow(step, firstIndex + offset)));
  if (renderedSteps.includes(selectedStep)) tree.setAttribute("aria-activedescendant", `step-${selectedStep.key}`);
  else tree.removeAttribute("aria-activedescendant");
}

// Expand the selected step's ancestors, and scroll the tree until the step is at least `marginPx` inside it.
function revealSelection(marginPx) {
  for (const { key } of getAncestors(selectedStep)) isCollapsedByKey.set(key, false);
  updateVisibleSteps();
  const rowTop = visibleSteps.indexOf(selectedStep) * ROW_HEIGHT_PX;
  const minScrollTop = rowTop + ROW_HEIGHT_PX + marginPx - tree.clientHeight;
  tree.scrollTop = Math.min(rowTop - marginPx, Math.max(tree.scrollTop, minScrollTop));
  renderRows();
}

// The tree can extend past the window, so its own scroll position does not make a row visible.
function scrollPageToSelection() {
  document.getElementById(`step-${selectedStep.key}`).scrollIntoView({ block: "nearest" });
}

function scrollPageToTimeline() {
  tree.closest(".timeline").scrollIntoView();
  scrollPageToSelection();
}

async function loadPanel() {
  const url = tree.dataset.panelUrl + selectedStep.spanId;
  await htmx.ajax("GET", url, { source: panel, target: panel, swap: "innerHTML" }).catch(() => {});
}

function selectStep(step) {
  if (!step) return;
  const isNewSelection = step !== selectedStep;
  selectedStep = step;
  revealSelection(0);
  scrollPageToSelection();
  if (!isNewSelection) return;
  // Debounced, so that key repeat loads only the last step's panel.
  clearTimeout(panelTimer);
  panelTimer = setTimeout(() => {
    history.replaceState(null, "", `?step=${step.spanId}`);
    panel.scrollTop = 0;
    loadPanel();
  }, PANEL_DEBOUNCE_MS);
}

// Select the step `spanId`, whose row may have to be requested first.
async function selectSpan(spanId) {
  const selectRow = () => selectStep(findStep(spanId));
  if (findStep(spanId)) selectRow();
  else await fetchSteps(spanId, selectRow);
}

function moveSelection(rowOffset) {
  const rowIndex = visibleSteps.indexOf(selectedStep) + rowOffset;
  selectStep(visibleSteps[Math.max(0, Math.min(visibleSteps.length - 1, rowIndex))]);
}

function expandStep(step) {
  isCollapsedByKey.set(step.key, false);
  if (!isUnloaded(step)) return updateVisibleSteps();
  selectStep(step);
  fetchSteps(step.spanId, () => selectStep(selectedStep));
}

function collapseStep(step) {
  isCollapsedByKey.set(step.key, true);
  if (getAncestors(selectedStep).includes(step)) selectStep(step);
  updateVisibleSteps();
}

// Collapse every parent. A root that contains all steps stays expanded, unless it is the only parent step.
function collapseAllSteps() {
  const parents = steps.filter(({ hasChildren }) => hasChildren);
  const innerParents = parents.filter(({ descendantCount }) => descendantCount < steps.length - 1);
  const hasInnerStep = innerParents.some(({ groupId }) => !groupId);
  for (const { key } of hasInnerStep ? innerParents : parents) isCollapsedByKey.set(key, true);
  selectStep(getAncestors(selectedStep).find(isCollapsed));
}

function expandOrSelectChild() {
  if (isCollapsed(selectedStep)) expandStep(selectedStep);
  else if (selectedStep.hasChildren) moveSelection(1);
}

function collapseOrSelectParent() {
  if (selectedStep.hasChildren && !isCollapsed(selectedStep)) collapseStep(selectedStep);
  else selectStep(getAncestors(selectedStep).at(-1));
}

function selectNextFailure() {
  const failures = steps.filter((step) => step.status === "error" || (isUnloaded(step) && step.failureCount));
  const isNext = ({ index, firstFailureId }) =>
    index > selectedStep.index || (index === selectedStep.index && firstFailureId !== selectedStep.key);
  selectSpan((failures.find(isNext) ?? failures[0]).firstFailureId);
}

const KEY_HANDLERS = {
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  PageDown: () => moveSelection(PAGE_ROW_COUNT),
  PageUp: () => moveSelection(-PAGE_ROW_COUNT),
  End: () => moveSelection(Infinity),
  Home: () => moveSelection(-Infinity),
  ArrowRight: expandOrSelectChild,
  ArrowLeft: collapseOrSelectParent,
};

tree.addEventListener("keydown", (event) => {
  const handleKey = KEY_HANDLERS[event.key];
  if (!handleKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  handleKey();
});

tree.addEventListener("click", ({ target }) => {
  const step = steps[target.closest(".step")?.dataset.index];
  if (!step?.hasChildren || !target.matches(".toggle")) selectStep(step);
  else if (isCollapsed(step)) expandStep(step);
  else collapseStep(step);
});

document.addEventListener("click", async (event) => {
  const spanId = event.target.closest("[data-step]")?.dataset.step;
  if (!spanId || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  await selectSpan(spanId);
  tree.focus({ preventScroll: true });
  scrollPageToTimeline();
});

nextFailureButton.addEventListener("click", selectNextFailure);

collapseAllButton.addEventListener("click", () => {
  if (hasCollapsedStep()) isCollapsedByKey.clear();
  else collapseAllSteps();
  updateVisibleSteps();
});

tree.addEventListener("scroll", renderRows, { passive: true });
addEventListener("resize", renderRows);
document.addEventListener("htmx:configRequest", ({ detail }) => {
  if (detail.elt.id !== "live") return;
  detail.parameters.step = selectedStep.spanId;
  detail.elt.addEventListener("htmx:beforeSwap", discardStalePoll); // it may be detached by then
});
document.addEventListener("htmx:afterSwap", ({ target }) => {
  if (target.id === "live") loadSteps();
});
for (const eventName of ["htmx:sendError", "htmx:responseError"]) {
  panel.addEventListener(eventName, () => panel.replaceChildren(createSpan("empty", "This step could not be loaded.")));
}

loadSteps();
revealSelection(3 * ROW_HEIGHT_PX);
if ("scroll" in tree.dataset) scrollPageToTimeline();
