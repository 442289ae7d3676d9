// Keeps the page current by fetching it again. The server writes all of the HTML.
const live = document.getElementById("live");
const lost = document.getElementById("lost");
const EVERY_MS = 2000;

// Changes only what differs, so that ticks, focus, selections and scrolling stay as they are.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  const isSame = shown.nodeType === Node.ELEMENT_NODE && shown.nodeName === fresh.nodeName;
  if (!isSame || shown.id !== fresh.id) return shown.replaceWith(fresh);
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const before = [...shown.childNodes];
  const after = [...fresh.childNodes];
  after.forEach((child, at) => (before[at] ? update(before[at], child) : shown.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

function showEndOfLog() {
  const log = document.getElementById("log");
  log?.scrollTo(0, log.scrollHeight);
}

async function refresh() {
  try {
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) throw new Error(page.querySelector(".box")?.textContent);
    const log = document.getElementById("log");
    const follows = !log || log.scrollTop + log.clientHeight > log.scrollHeight - 8;
    const ticked = [...live.querySelectorAll("input:checked")].map((box) => box.value);
    update(live, page.getElementById("live"));
    for (const box of live.querySelectorAll("[type=checkbox]")) box.checked = ticked.includes(box.value);
    if (follows) showEndOfLog();
    document.title = page.title;
    lost.textContent = "";
  } catch (error) {
    const cause = error instanceof TypeError || !error.message ? "zerolab web has ended." : error.message;
    lost.textContent = `This is out of date: ${cause}`;
  }
}

async function keepCurrent() {
  if (!document.hidden) await refresh();
  setTimeout(keepCurrent, EVERY_MS);
}

live.addEventListener("click", async ({ target }) => {
  const { stop, name } = target.dataset;
  if (stop && confirm(`Stop ${name}? A run saves a checkpoint first.`)) {
    await fetch(stop, { method: "POST" }).catch(() => {});
    await refresh();
  }
});
showEndOfLog();
setTimeout(keepCurrent, EVERY_MS);
