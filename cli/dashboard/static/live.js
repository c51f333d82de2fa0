// Keeps a live page current: it fetches the page again, and patches the regions that changed.
// After each update it sends `rollstream:updated` on the document.
const PAUSE_MS = 1000;
const SILENCE_MS = 5000;
const regionsOf = (page) => [...page.querySelectorAll("[data-region]")];
const served = new Map(regionsOf(document).map((region) => [region.id, region.innerHTML]));
const showNote = (id, isShown) => (document.getElementById(id).hidden = !isShown);

let pointerDownAt = null;
addEventListener("pointerdown", () => (pointerDownAt = performance.now()));
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) addEventListener(type, () => (pointerDownAt = null));

// After Back, a browser would put what was last typed into a form, over a page that its URL has filtered otherwise.
for (const form of document.forms) form.setAttribute("autocomplete", "off");
addEventListener("pageshow", (event) => event.persisted && [...document.forms].forEach((form) => form.reset()));

// A box with `data-end` is scrolled to its end once, when it is first visible.
const openedAtEnd = new WeakSet();
function openAtEnd() {
  for (const box of document.querySelectorAll("[data-end]")) {
    if (openedAtEnd.has(box) || !box.checkVisibility()) continue;
    openedAtEnd.add(box);
    box.scrollTop = box.scrollHeight;
  }
}
addEventListener("toggle", openAtEnd, true);

// Nodes are changed in place, since a new node would lose its focus, its scroll position and what was typed into it.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) return void (shown.nodeValue = fresh.nodeValue);
  const chosen = shown.matches("select") && shown.value;
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  patchChildren(shown, fresh);
  if (chosen !== false && [...shown.options].some((option) => option.value === chosen)) shown.value = chosen;
}

const keyOf = (node) => node.getAttribute?.("id") ?? node.getAttribute?.("href") ?? (node.nodeName === "OPTION" ? node.value : null);
const isAlike = (node, other) => node.nodeName === other.nodeName && node.classList?.[0] === other.classList?.[0];

function patchChildren(parent, fresh) {
  const children = [...fresh.childNodes];
  const wanted = new Set(children.map(keyOf));
  for (const child of [...parent.children]) if (keyOf(child) !== null && !wanted.has(keyOf(child))) child.remove();
  const keyed = new Map([...parent.children].reverse().map((child) => [keyOf(child), child]));
  let next = parent.firstChild;
  for (const child of children) {
    const key = keyOf(child);
    const match = key === null ? findAlike(next, child) : keyed.get(key);
    keyed.delete(key);
    if (match?.nodeName !== child.nodeName || match.parentNode !== parent) {
      parent.insertBefore(child, next);
      continue;
    }
    while (next !== match) next = removeAndGetNext(next);
    next = match.nextSibling;
    patch(match, child);
  }
  while (next) next = removeAndGetNext(next);
}

// Returns the next node like `child`. The search does not pass a node with a key, or for a text any other node.
function findAlike(start, child) {
  for (let node = start; node && keyOf(node) === null; node = node.nextSibling) {
    if (isAlike(node, child)) return node;
    if (child.nodeType !== Node.ELEMENT_NODE) break;
  }
}

function removeAndGetNext(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function update(region, fresh) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const focusedPlace = focused?.closest("[id]").id;
  const isAtEnd = (box) => box.checkVisibility() && box.scrollTop + box.clientHeight >= box.scrollHeight - 2;
  const following = [...region.querySelectorAll(".scroll")].filter(isAtEnd);
  const opened = [...region.querySelectorAll("details")].map((details) => [details, details.id, details.open]);
  served.set(region.id, fresh.innerHTML);
  patchChildren(region, fresh);
  for (const [details, id, isOpen] of opened) (document.getElementById(id) ?? details).open = isOpen;
  for (const box of following) box.scrollTop = box.scrollHeight;
  if (focused && !focused.isConnected) {
    // It has moved, or its link has changed, so the focus goes to what has taken its place.
    const place = document.getElementById(focusedPlace);
    const alike = place ? [place, ...place.querySelectorAll(focused.localName)].filter((it) => isAlike(it, focused)) : [];
    const same = alike.find((it) => keyOf(it) === keyOf(focused)) ?? alike.find((it) => it.textContent === focused.textContent);
    same?.focus({ preventScroll: true });
  }
}

function hasSelection(region) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(region);
}

// Updates the page once, and returns whether to keep polling.
async function refresh() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const isLive = "live" in page.querySelector("main").dataset;
  const fresh = regionsOf(page);
  if (fresh.map((region) => region.id).join() !== [...served.keys()].join()) {
    // The page has different regions: a missing run or rollout has appeared, or the run has been removed.
    location.reload();
    return false;
  }
  const changed = fresh.filter((region) => served.get(region.id) !== region.innerHTML);
  // Nothing moves under a click, and selected text stays until it has been copied.
  const free = pointerDownAt === null ? changed.filter((region) => !hasSelection(document.getElementById(region.id))) : [];
  const isClick = pointerDownAt !== null && performance.now() - pointerDownAt < PAUSE_MS;
  if (!isClick) showNote("held", free.length < changed.length);
  for (const region of free) update(document.getElementById(region.id), region);
  if (free.length) {
    openAtEnd();
    document.dispatchEvent(new Event("rollstream:updated"));
  }
  return isLive || free.length < changed.length;
}

async function follow() {
  let isLive = "live" in document.querySelector("main").dataset;
  for (let took = 0; isLive; ) {
    // Poll less often if the page is slow to load.
    await new Promise((resolve) => setTimeout(resolve, Math.max(PAUSE_MS, 3 * Math.min(took, 2000))));
    if (document.hidden) continue;
    const started = performance.now();
    const silence = setTimeout(showNote, SILENCE_MS, "offline", true);
    try {
      isLive = await refresh();
      showNote("offline", false);
    } catch {
      showNote("offline", true);
    }
    clearTimeout(silence);
    took = performance.now() - started;
  }
}

openAtEnd();
follow();
