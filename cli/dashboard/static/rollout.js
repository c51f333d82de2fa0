// Unfolds and highlights the part of a rollout that the URL names, and serves the buttons that fold and unfold.
function targetOf(hash) {
  try {
    return document.getElementById(decodeURIComponent(hash.slice(1)));
  } catch {
    return null; // The hash is not valid percent-encoding.
  }
}

// `:target` would be lost when a live page replaces the element, so a class stands in for it.
function highlight() {
  for (const element of document.querySelectorAll(".target")) element.classList.remove("target");
  const target = targetOf(location.hash);
  target?.classList.add("target");
  return target;
}

let reached = null;
function goToTarget() {
  if (!(reached = highlight())) return;
  for (let details = reached.closest("details"); details; details = details.parentElement.closest("details")) details.open = true;
  if (!reached.id.endsWith("-seat")) for (const details of reached.querySelectorAll("details")) details.open = true;
  reached.scrollIntoView();
}

addEventListener("hashchange", goToTarget);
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
