// Polls the job list. The server renders and escapes all markup, so this script handles no text from a job.

// Matches the update interval of a job's status. Each poll lists all jobs in the namespace.
const POLL_INTERVAL_MILLISECONDS = 2000;

const jobList = document.getElementById("jobs");
const staleBadge = document.getElementById("stale");

async function refreshJobList() {
  const response = await fetch("./");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error("Cannot read the cluster");
  const updatedList = page.getElementById("jobs");
  if (updatedList.isEqualNode(jobList)) return;
  const focusedHref = document.activeElement.getAttribute("href");
  jobList.replaceChildren(...updatedList.childNodes);
  [...jobList.querySelectorAll("a")].find((link) => link.getAttribute("href") === focusedHref)?.focus({ preventScroll: true });
}

while (true) {
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MILLISECONDS));
  if (document.hidden) continue;
  try {
    await refreshJobList();
    staleBadge.hidden = true;
  } catch (error) {
    staleBadge.textContent = error instanceof TypeError ? "podfold dashboard has stopped" : error.message;
    staleBadge.hidden = false;
  }
}
