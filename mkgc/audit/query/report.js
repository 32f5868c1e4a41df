const PAGE_SIZE = 15;
const formatCount = (count) => count.toLocaleString("en");

// Shows the first items of the section's list that contain every search word. Returns the update function.
function paginate(section, onUpdate = () => {}) {
  const button = section.querySelector(":scope > button");
  const items = [...section.querySelectorAll(":scope > ol > li")].map((element) => ({
    element,
    text: `${element.dataset.terms ?? ""} ${element.textContent}`.toLowerCase(),
  }));
  let limit, words;

  function update(newLimit, newWords) {
    [limit, words] = [newLimit, newWords];
    let matchCount = 0;
    for (const { element, text } of items) {
      element.hidden = !(words.every((word) => text.includes(word)) && ++matchCount <= limit);
    }
    if (button) {
      button.hidden = matchCount <= limit;
      button.textContent = `Show more (${formatCount(matchCount - limit)} hidden)`;
    }
    onUpdate(Math.min(matchCount, limit), matchCount);
  }

  button?.addEventListener("click", () => update(limit + 100, words));
  update(PAGE_SIZE, []);
  return update;
}

paginate(document.getElementById("unresolved"));
paginate(document.getElementById("verification"));
const updateJobs = paginate(document.getElementById("jobs"), (shownCount, matchCount) => {
  document.getElementById("matches").textContent = matchCount
    ? `Showing ${formatCount(shownCount)} of ${formatCount(matchCount)}`
    : "No job matches";
});
const search = document.getElementById("search");
search.addEventListener("input", () => updateJobs(PAGE_SIZE, search.value.toLowerCase().split(/\s+/)));
search.hidden = false;
