// Browsers may break a line between a formula and the punctuation after it, unless both are in one span.
document.addEventListener("DOMContentLoaded", () => {
  for (const formula of document.querySelectorAll("article span.math")) {
    const text = formula.nextSibling;
    const punctuation = text?.nodeType === Node.TEXT_NODE && text.data.match(/^[.,;:?)]+/)?.[0];
    if (!punctuation) continue;
    text.deleteData(0, punctuation.length);
    formula.append(punctuation);
  }
});
