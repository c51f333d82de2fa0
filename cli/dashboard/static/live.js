// Keeps a live page current: it fetches the page again, and swaps the regions that changed.
const PAUSE_MS = 1000;
const regionsOf = (page) => [...page.querySelectorAll("[data-region]")];
const served = new Map(regionsOf(document).map((region) => [region.id, region.innerHTML]));
let pointerIsDown = false;
addEventListener("pointerdown", () => (pointerIsDown = true));
for (const type of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(type, () => (pointerIsDown = false));
addEventListener("input", (event) => event.target.closest("[data-region]")?.setAttribute("data-edited", ""));

// A region that the user is clicking, selecting text in or editing is not replaced.
function isInUse(region) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && region.contains(selection.anchorNode);
  return pointerIsDown || hasSelection || "edited" in region.dataset || region.querySelector("input:focus, select:focus");
}

function swap(region, fresh) {
  const scrollers = (root) => [...root.querySelectorAll(".scroll, .short, .columns, .wide")];
  const positions = scrollers(region).map((element) => [element.scrollLeft, element.scrollTop]);
  const opened = new Map([...region.querySelectorAll("details")].map((details) => [details.id, details.open]));
  served.set(region.id, fresh.innerHTML);
  region.replaceChildren(...fresh.childNodes);
  for (const details of region.querySelectorAll("details")) details.open = opened.get(details.id) ?? details.open;
  scrollers(region).forEach((element, index) => element.scrollTo(...(positions[index] ?? [0, 0])));
}

// Updates the page once, and returns whether to keep polling.
async function refresh() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = regionsOf(page);
  if (fresh.map((region) => region.id).join() !== [...served.keys()].join()) {
    // The page has different regions: a missing run or rollout has appeared, or the run has been removed.
    location.reload();
    return false;
  }
  let isBehind = false;
  for (const region of fresh.filter((region) => served.get(region.id) !== region.innerHTML)) {
    const shown = document.getElementById(region.id);
    if (isInUse(shown)) isBehind = true;
    else swap(shown, region);
  }
  return isBehind || "live" in page.querySelector("main").dataset;
}

async function follow() {
  let isLive = "live" in document.querySelector("main").dataset;
  for (let took = 0; isLive; ) {
    // Poll less often if the page is slow to load.
    await new Promise((resolve) => setTimeout(resolve, Math.max(PAUSE_MS, 3 * Math.min(took, 2000))));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      isLive = await refresh();
      document.getElementById("offline").hidden = true;
    } catch {
      document.getElementById("offline").hidden = false;
    }
    took = performance.now() - started;
  }
}

follow();
