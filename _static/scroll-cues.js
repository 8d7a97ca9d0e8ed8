// Marks the tables and equations that are wider than their container. book.css draws the cue.
// A displayed equation is scaled down to fit instead, if it stays legible.
addEventListener("load", async () => {
  const MIN_EQUATION_SCALE = 0.72;
  await window.MathJax?.startup?.promise;
  const containers = document.querySelectorAll(
    "article :is(.pst-scrollable-table-container, .output.text_html, .math, div.math mjx-container)",
  );

  function fitEquation(container) {
    const equation = container.querySelector(":scope[display] > mjx-math");
    if (!equation) return;
    equation.style.fontSize = "";
    const scale = (container.clientWidth - 2) / equation.offsetWidth;
    if (scale < 1 && scale >= MIN_EQUATION_SCALE) equation.style.fontSize = `${100 * scale}%`;
  }

  function updateLayout(container) {
    fitEquation(container);
    updateCue(container);
  }

  function updateCue(container) {
    const overflowWidth = container.scrollWidth - container.clientWidth;
    const isScrollable = overflowWidth > 2 && getComputedStyle(container).overflowX !== "visible";
    container.classList.toggle("is-scrollable", isScrollable);
    container.classList.toggle("has-more-right", isScrollable && container.scrollLeft < overflowWidth - 2);
    if (isScrollable) container.tabIndex = 0;
  }

  // The observer also fires when a dropdown opens. The cue changes heights, so it waits for the next frame.
  const observer = new ResizeObserver((entries) =>
    requestAnimationFrame(() => entries.forEach(({ target }) => updateLayout(target))),
  );
  for (const container of containers) {
    observer.observe(container);
    container.addEventListener("scroll", () => updateCue(container));
  }
  await document.fonts.ready;
  containers.forEach(updateLayout);
});
