// Loads each element with a `data-panel` on its own and keeps it fresh.
const panels = (() => {
  const TOOLBAR = ".filters, .time";
  const loads = new WeakMap();
  const all = (root = document) => [...root.querySelectorAll("[data-panel]")];

  function withParameters(href, changes) {
    const url = new URL(href, location.href);
    for (const [name, value] of Object.entries(changes)) {
      if (value) url.searchParams.set(name, value);
      else url.searchParams.delete(name);
    }
    return url;
  }

  function show(panel, html) {
    const drawn = charts.within(panel);
    keepingPlace(panel, () => {
      panel.innerHTML = html;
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
    delete panel.dataset.drawnFor;
    panel.dispatchEvent(new Event("panel:loaded", { bubbles: true }));
    return charts.drawAll(panel);
  }

  // What another URL showed is no answer to this one, not even an old answer.
  function fail(panel, message) {
    if (panel.dataset.drawnFor) show(panel, "");
    panel.querySelector(":scope > .failure")?.remove();
    const note = Object.assign(document.createElement("p"), { className: "problem failure", role: "alert" });
    note.textContent = panel.children.length ? `Not up to date: ${message}` : message;
    if (!panel.matches(TOOLBAR)) panel.prepend(note);
  }

  function send(method, url, body, signal) {
    const token = document.querySelector("meta[name=csrf-token]").content;
    return fetch(url, { method, body: typeof body === "string" ? body : JSON.stringify(body), headers: { "X-CSRF-Token": token }, signal });
  }

  async function problemOf(response) {
    if (response.status === 401) location.reload();
    return (await response.json().catch(() => ({}))).detail ?? `The server answered ${response.status}.`;
  }

  // A link would fail in silence. With a `body`, it is a POST.
  async function download(control, url, body) {
    const place = control.closest(".card > header") ?? control.parentElement;
    place.parentElement.querySelector(":scope > .download")?.remove();
    control.ariaBusy = "true";
    try {
      const response = await send(body ? "POST" : "GET", url, body);
      if (!response.ok) throw new Error(await problemOf(response));
      const [, name] = response.headers.get("Content-Disposition").match(/filename="(.+)"/);
      const href = URL.createObjectURL(await response.blob());
      Object.assign(document.createElement("a"), { href, download: name }).click();
      URL.revokeObjectURL(href);
    } catch (error) {
      const textContent = `The download failed: ${error instanceof TypeError ? "the server does not answer." : error.message}`;
      place.after(Object.assign(document.createElement("p"), { className: "problem download", role: "alert", textContent }));
    }
    control.ariaBusy = "false";
  }

  const abort = (panel) => loads.get(panel)?.controller?.abort();

  async function load(panel, { isRefresh = false } = {}) {
    const last = loads.get(panel);
    abort(panel);
    const state = { html: last?.html, controller: new AbortController() };
    loads.set(panel, state);
    if (!last) panel.ariaBusy = "true";
    try {
      const response = await fetch(panel.dataset.panel, { signal: state.controller.signal });
      if (!response.ok) throw new Error(await problemOf(response));
      const html = await response.text();
      if (html !== state.html && !(isRefresh && pauseOf(panel))) await show(panel, (state.html = html));
    } catch (error) {
      if (error.name === "AbortError") return;
      state.html = null;
      fail(panel, error instanceof TypeError ? "The server does not answer." : error.message);
    }
    Object.assign(state, { controller: null, finishedAt: Date.now() });
    panel.ariaBusy = "false";
  }

  // Why a refresh would disturb the reader now, if it would.
  function pauseOf(panel) {
    const selection = getSelection();
    if (!selection.isCollapsed && selection.containsNode(panel, true)) return "while text is selected";
    if (panel.querySelector(":popover-open, .menu[open]")) return "while the details are open";
    if (panel.querySelector(":is(input, select, textarea):focus")) return "while a field is in use";
    const pointing = matchMedia("(hover: hover)").matches && panel.querySelector(".chart:hover");
    return pointing || document.querySelector(".dragcover") ? "while the pointer is on a chart" : "";
  }

  function refreshWhatIsDue() {
    const usual = Number(document.querySelector("main").dataset.refresh);
    if (document.hidden || !usual) return;
    let notice = "";
    for (const panel of all()) {
      const seconds = Number(panel.dataset.every ?? usual);
      const isDue = seconds && Date.now() - loads.get(panel)?.finishedAt >= seconds * 1000;
      if (!isDue) continue;
      const pause = pauseOf(panel);
      if (!pause) load(panel, { isRefresh: true });
      else if (!panel.matches(TOOLBAR)) notice = `Updates are paused ${pause}.`;
    }
    const status = document.getElementById("paused");
    if (status.textContent !== notice) status.textContent = notice;
  }

  // The page brings its range with it.
  const reloadAll = () => Promise.all(all().map((panel) => (panel.matches(".time") ? loads.set(panel, { finishedAt: Date.now() }) : load(panel))));
  setInterval(refreshWhatIsDue, 500);
  reloadAll();
  return { TOOLBAR, abort, all, download, problemOf, reloadAll, send, withParameters };
})();
