// Loads each element with a `data-panel` on its own and keeps it fresh. A change of URL within a page keeps the
// old panels on show until the new ones are in.
const panels = (() => {
  const loads = new WeakMap();
  const all = (root = document) => [...root.querySelectorAll("[data-panel]")];
  let navigation;

  function withParameters(href, changes) {
    const url = new URL(href, location.href);
    for (const [name, value] of Object.entries(changes)) {
      if (value) url.searchParams.set(name, value);
      else url.searchParams.delete(name);
    }
    return url;
  }

  // Runs `change`, then gives the focus, open sections and scroll offsets to the elements that took their place.
  function keepingPlace(root, change) {
    const controls = () => [...root.querySelectorAll("a, button, select, input, textarea, summary, [tabindex]")];
    const focused = root.contains(document.activeElement) ? document.activeElement : null;
    const position = controls().indexOf(focused);
    const opened = [...root.querySelectorAll("details[open][id]")].map((details) => details.id);
    const scrollers = () => [...root.querySelectorAll(".scroll")];
    const offsets = scrollers().map((box) => [box.scrollLeft, box.scrollTop]);
    change();
    opened.forEach((id) => document.getElementById(id)?.setAttribute("open", ""));
    scrollers().forEach((box, index) => offsets[index] && box.scrollTo(...offsets[index]));
    if (position < 0) return;
    const same = (control) => (focused.id ? control.id === focused.id : control.textContent === focused.textContent);
    const candidates = controls();
    const atPosition = candidates[position];
    (atPosition && same(atPosition) ? atPosition : (candidates.find(same) ?? atPosition))?.focus({ preventScroll: true });
  }

  function show(panel, html) {
    const drawn = charts.within(panel);
    keepingPlace(panel, () => {
      const typed = [...panel.querySelectorAll("[data-send] input[id]")].filter((field) => field.value !== field.defaultValue);
      panel.innerHTML = html;
      typed.forEach((field) => document.getElementById(field.id)?.replaceWith(field));
      for (const fresh of charts.within(panel)) {
        const kept = drawn.shift();
        if (!kept) break;
        kept.dataset.figure = fresh.dataset.figure;
        kept.ariaLabel = fresh.ariaLabel;
        kept.style.height = fresh.style.height;
        fresh.replaceWith(kept);
      }
    });
    charts.discard(drawn);
    panel.dispatchEvent(new Event("panel:loaded", { bubbles: true }));
    return charts.drawAll(panel);
  }

  function fail(panel, message) {
    panel.querySelector(":scope > .failure")?.remove();
    const note = Object.assign(document.createElement("p"), { className: "problem failure", role: "alert" });
    note.textContent = panel.children.length ? `Not up to date: ${message}` : message;
    if (!panel.matches(".filters")) panel.prepend(note);
  }

  function send(method, url, body, signal) {
    const token = document.querySelector("meta[name=csrf-token]").content;
    return fetch(url, { method, body: JSON.stringify(body), headers: { "X-CSRF-Token": token }, signal });
  }

  async function problemOf(response) {
    if (response.status === 401) location.reload();
    return (await response.json().catch(() => ({}))).detail ?? `The server answered ${response.status}.`;
  }

  async function load(panel) {
    const last = loads.get(panel);
    last?.controller?.abort();
    const state = { html: last?.html, controller: new AbortController() };
    loads.set(panel, state);
    if (!last) panel.ariaBusy = "true";
    try {
      const response = await fetch(panel.dataset.panel, { signal: state.controller.signal });
      if (!response.ok) throw new Error(await problemOf(response));
      const html = await response.text();
      if (html !== state.html) await show(panel, (state.html = html));
    } catch (error) {
      if (error.name === "AbortError") return;
      state.html = null;
      fail(panel, error instanceof TypeError ? "The server does not answer." : error.message);
    }
    Object.assign(state, { controller: null, finishedAt: Date.now() });
    panel.ariaBusy = "false";
  }

  function isInUse(panel) {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && panel.contains(selection.anchorNode);
    const pointing = matchMedia("(hover: hover)").matches && panel.querySelector(".chart:hover");
    const dragging = document.querySelector(".dragcover");
    return selecting || pointing || dragging || panel.querySelector(":popover-open, :is(input, select, textarea):focus");
  }

  function refreshWhatIsDue() {
    const usual = Number(document.querySelector("main").dataset.refresh);
    if (document.hidden || !usual) return;
    for (const panel of all()) {
      const seconds = Number(panel.dataset.every ?? usual);
      const due = seconds && Date.now() - loads.get(panel)?.finishedAt >= seconds * 1000;
      if (due && !isInUse(panel)) load(panel);
    }
  }

  function replacePage(page) {
    const route = (panel) => panel.dataset.panel.split("?")[0];
    const old = all();
    const drawn = charts.within(document);
    const offset = scrollY;
    old.forEach((panel) => loads.get(panel)?.controller?.abort());
    keepingPlace(document.body, () => {
      document.body.replaceChildren(...page.body.children);
      for (const panel of all().filter((panel) => !panel.matches(".filters"))) {
        const index = old.findIndex((other) => route(other) === route(panel));
        if (index >= 0) panel.replaceChildren(...old.splice(index, 1)[0].children);
      }
    });
    charts.discard(drawn.filter((chart) => !chart.isConnected));
    document.title = page.title;
    scrollTo(0, offset);
    all().forEach(load);
    document.dispatchEvent(new Event("page:replaced"));
  }

  async function go(url, { remember = true } = {}) {
    navigation?.abort();
    const { signal } = (navigation = new AbortController());
    try {
      const response = await fetch(url, { signal });
      if (!response.ok) return location.assign(url);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (remember && response.url !== location.href) history.pushState(null, "", response.url);
      replacePage(page);
    } catch (error) {
      if (error.name !== "AbortError") location.assign(url);
    }
  }

  addEventListener("popstate", () => location.hash || go(location.href, { remember: false }));
  setInterval(refreshWhatIsDue, 500);
  all().forEach(load);
  return { go, load, problemOf, send, withParameters, reloadAll: () => all().forEach(load) };
})();
