// In a long list of rollouts, brings the first chosen one into view without moving the page.
const list = document.querySelector("#choices .list");
const chosen = list.querySelector(":checked[name=first]")?.closest("tr");
if (chosen) list.scrollTop = chosen.offsetTop - list.clientHeight / 2;

// In a long text, the first words that differ may be below the edge of its box.
for (const box of document.querySelectorAll("#difference .scroll")) {
  const top = box.querySelector("mark")?.offsetTop;
  if (top > box.clientHeight - 40) box.scrollTop = top - 60;
}
