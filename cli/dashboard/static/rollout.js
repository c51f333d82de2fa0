// Unfolds and highlights the part of a rollout that the URL names, and serves the buttons that fold and unfold.
function targetOf(hash) {
  try {
    return document.getElementById(decodeURIComponent(hash.slice(1)));
  } catch {
    return null; // The hash is not valid percent-encoding.
  }
}

// Returns the range of the search's match that the URL carries, if the element has it.
function matchIn(element) {
  const forms = JSON.parse(document.getElementById("rollout")?.dataset.match ?? "[]");
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (forms.length && walker.nextNode()) texts.push(walker.currentNode);
  // A summary repeats the start of what it folds, and may be cut off, so it is tried last.
  texts.sort((one, other) => !!one.parentElement.closest("summary") - !!other.parentElement.closest("summary"));
  for (const [before, match] of forms) {
    const text = texts.find((it) => it.data.includes(before + match));
    if (!text) continue;
    const start = text.data.indexOf(before + match) + before.length;
    const range = new Range();
    range.setStart(text, start);
    range.setEnd(text, start + match.length);
    return range;
  }
}

function scrollToMatch(range) {
  for (let box = range.startContainer.parentElement; box !== document.body; box = box.parentElement) {
    box.removeAttribute("data-end");
    const [inner, outer] = [range.getBoundingClientRect(), box.getBoundingClientRect()];
    box.scrollBy(inner.right > outer.right ? inner.left - outer.left : 0, inner.top - outer.top - box.clientHeight / 2);
  }
  const { top, bottom } = range.getBoundingClientRect();
  if (bottom > innerHeight * 0.9) scrollBy(0, top - innerHeight / 2);
}

let match = null;
// `:target` would be lost when a live page replaces the element, so a class stands in for it.
function highlight() {
  for (const element of document.querySelectorAll(".target")) element.classList.remove("target");
  const target = targetOf(location.hash);
  target?.classList.add("target");
  match = target && matchIn(target);
  CSS.highlights.set("match", match ? new Highlight(match) : new Highlight());
  return target;
}

let reached = null;
function goToTarget() {
  if (!(reached = highlight())) return;
  for (let details = reached.closest("details"); details; details = details.parentElement.closest("details")) details.open = true;
  if (!reached.id.endsWith("-seat")) for (const details of reached.querySelectorAll("details")) details.open = true;
  reached.scrollIntoView();
  if (match) scrollToMatch(match);
}

addEventListener("hashchange", goToTarget);
// Until the page has loaded, the browser itself scrolls to the start of the target.
addEventListener("load", () => match && requestAnimationFrame(goToTarget));
// The target may appear only now. Or it has been replaced, as when the rollout ends, and is followed if it was in view.
let wasInView = true;
addEventListener("scroll", () => {
  const box = reached?.isConnected && reached.getBoundingClientRect();
  if (box) wasInView = box.bottom > 0 && box.top < innerHeight;
});
document.addEventListener("rollstream:updated", () => (reached?.isConnected || !wasInView ? highlight() : goToTarget()));

addEventListener("click", (event) => {
  const { fold, unfold } = event.target.dataset;
  const steps = document.getElementById(fold ?? unfold ?? "");
  for (const details of steps?.querySelectorAll("details") ?? []) details.open = !fold;
  // A link to the present target changes no hash, though its target may have been folded since.
  if (location.hash && event.target.closest("a")?.href === location.href) goToTarget();
});

goToTarget();
