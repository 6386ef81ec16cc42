// Replaces the page with a JSON summary of every iframe's layout and content.
onload = () => {
  const results = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument;
    page.querySelectorAll("details").forEach((element) => (element.open = true));
    const elements = [...page.querySelectorAll("*")];
    const overflowsViewport = (element) => {
      const box = element.getBoundingClientRect();
      return box.left < -1 || box.right > frame.clientWidth + 1;
    };
    results[frame.name] = {
      width: page.documentElement.scrollWidth,
      overflowing: elements
        .filter((element) => !element.parentElement?.closest(".scroll") && overflowsViewport(element))
        .map((element) => element.outerHTML.slice(0, 100)),
      fetched: frame.contentWindow.performance.getEntriesByType("resource").map((entry) => entry.name),
      links: elements.flatMap((element) => element.getAttribute("href") ?? element.getAttribute("src") ?? []),
      ids: elements.flatMap((element) => element.id || []),
      tags: [...new Set(elements.map((element) => element.localName))],
      attributes: [...new Set(elements.flatMap((element) => element.getAttributeNames()))],
      text: page.body.textContent,
    };
  }
  const output = Object.assign(document.createElement("pre"), { textContent: JSON.stringify(results) });
  document.body.replaceChildren(output);
};
