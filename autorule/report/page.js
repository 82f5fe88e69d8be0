for (const table of document.querySelectorAll("table.sortable")) {
  const headers = [...table.tHead.rows[0].cells];
  headers.forEach((header, column) => {
    header.querySelector("button")?.addEventListener("click", () => {
      const descending = header.getAttribute("aria-sort") !== "descending";
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
      // A rule's row and its sources are one body, and move together.
      const cell = (body) => body.rows[0].cells[column];
      const order = (a, b) =>
        "value" in cell(a).dataset
          ? cell(a).dataset.value - cell(b).dataset.value
          : cell(a).textContent.trim().localeCompare(cell(b).textContent.trim());
      table.append(...[...table.tBodies].sort((a, b) => (descending ? order(b, a) : order(a, b))));
    });
  });
}

for (const button of document.querySelectorAll("button.reveal")) {
  button.addEventListener("click", () => {
    const sources = button.closest("tbody").rows[1];
    sources.hidden = !sources.hidden;
    button.setAttribute("aria-expanded", !sources.hidden);
  });
}
