// Goes to another URL of the same page. The old panels stay on show until the new ones are in.
const pages = (() => {
  const RANGE = ["range", "from", "to"];
  const PAGING = ["before", "page"];
  let latest = new URL(location.href);
  let loading;

  // A link holds the state in which it was drawn. If the reader has chosen something since, it adds only what it changes.
  function withLaterChoices(href, origin, changes) {
    const asked = new URL(href, location.href);
    const drawn = new URL(origin.closest("[data-drawn-for]").dataset.drawnFor).searchParams;
    const names = new Set([...drawn.keys(), ...asked.searchParams.keys()]);
    const changed = [...names].filter((name) => drawn.get(name) !== asked.searchParams.get(name));
    const isWayBack = !changed.length && !Object.keys(changes).length;
    if (isWayBack || String(drawn) === String(latest.searchParams)) return panels.withParameters(asked, changes);
    if (changed.some((name) => RANGE.includes(name))) changed.push(...RANGE);
    const added = [...changed, ...PAGING].map((name) => [name, asked.searchParams.get(name)]);
    return panels.withParameters(latest, { ...Object.fromEntries(added), ...changes });
  }

  // A menu's choices come with its panel, and a second filter should not have to wait for that.
  function keepChoices(oldMenus) {
    for (const old of oldMenus) {
      const menu = document.getElementById(old.id);
      const present = new Set([...menu.options].map((option) => option.value));
      menu.append(...[...old.options].filter(({ value }) => !present.has(value)).map(({ text, value }) => new Option(text, value)));
    }
  }

  function replacePage(page) {
    const route = (panel) => panel.dataset.panel.split("?")[0];
    const old = panels.all();
    const menus = document.querySelectorAll(".filters select");
    const drawn = charts.within(document);
    const offset = scrollY;
    old.forEach(panels.abort);
    keepingPlace(document.body, () => {
      document.body.replaceChildren(...page.body.children);
      keepChoices(menus);
      for (const panel of panels.all().filter((panel) => !panel.matches(panels.TOOLBAR))) {
        const index = old.findIndex((other) => route(other) === route(panel));
        if (index < 0) continue;
        const [former] = old.splice(index, 1);
        panel.dataset.drawnFor = former.dataset.drawnFor ?? document.body.dataset.drawnFor;
        panel.replaceChildren(...former.children);
      }
    });
    document.body.dataset.drawnFor = location.href;
    charts.discard(drawn.filter((chart) => !chart.isConnected));
    document.title = page.title;
    scrollTo(0, offset);
    panels.reloadAll();
    document.dispatchEvent(new Event("page:replaced"));
  }

  // Resolves to whether the page was replaced. `onRefusal` is told why the server will not show the URL.
  async function show(url, { remember = true, onRefusal } = {}) {
    loading?.abort();
    const { signal } = (loading = new AbortController());
    latest = url;
    try {
      const response = await fetch(url, { signal });
      if (response.ok) {
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        if (remember && response.url !== location.href) history.pushState(null, "", response.url);
        latest = new URL(response.url);
        replacePage(page);
        return true;
      }
      latest = new URL(document.body.dataset.drawnFor);
      if (response.status === 400 && onRefusal) onRefusal(await panels.problemOf(response));
      else location.assign(url);
    } catch (error) {
      if (error.name !== "AbortError") location.assign(url);
    }
    return false;
  }

  // `origin` is the control that holds `href`, and `changes` are the parameters that the reader gave it.
  function go(href, { origin = document.body, changes = {}, onRefusal } = {}) {
    return show(withLaterChoices(href, origin, changes), { onRefusal });
  }

  // Adds a choice that the page shows already to its URL, and to every way on from here.
  function note(changes) {
    const links = [...document.querySelectorAll("main a")].filter((link) => link.pathname === location.pathname || link.matches(".json"));
    for (const link of links) link.search = panels.withParameters(link.href, changes).search;
    for (const name of ["data-navigate", "data-panel", "data-drawn-for"]) {
      for (const element of document.querySelectorAll(`[${name}]`)) {
        const url = panels.withParameters(element.getAttribute(name), changes);
        element.setAttribute(name, name === "data-panel" ? url.pathname + url.search : url);
      }
    }
    latest = panels.withParameters(latest, changes);
    history.replaceState(null, "", panels.withParameters(location.href, changes));
  }

  document.body.dataset.drawnFor = location.href;
  addEventListener("popstate", () => show(new URL(location.href), { remember: false }));
  return { go, note };
})();
