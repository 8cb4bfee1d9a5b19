// Links, menus and forms. `data-navigate` puts a control's values in the URL; `data-send` sends a form as JSON.
(() => {
  async function sendForm(form) {
    if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
    const body = {};
    for (const [name, value] of new FormData(form)) {
      // A matcher's value is JSON, because HTML would change a caller's control characters and it would match nothing.
      if (name.startsWith("matchers.")) (body.matchers ??= {})[name.slice("matchers.".length)] = JSON.parse(value);
      else if (value) body[name] = value;
    }
    const button = form.querySelector("button");
    const problem = form.querySelector(".problem");
    button.disabled = true;
    const response = await panels.send(...form.dataset.send.split(" "), body).catch(() => null);
    button.disabled = false;
    problem.hidden = Boolean(response?.ok);
    if (!response?.ok) {
      problem.textContent = response ? await panels.problemOf(response) : "The server does not answer.";
      return;
    }
    form.reset();
    const answer = form.querySelector("[data-answer]");
    if (answer) {
      answer.textContent = (await response.json())[answer.dataset.answer];
      answer.parentElement.hidden = false;
    }
    panels.reloadAll();
  }

  function switchTheme() {
    const root = document.documentElement;
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = isDark ? "light" : "dark";
    document.cookie = `theme=${root.dataset.theme}; path=/; max-age=31536000; samesite=lax`;
    charts.drawAll();
  }

  function offerZones() {
    const menu = document.getElementById("zone");
    if (menu.options.length > 2) return;
    const own = Intl.DateTimeFormat().resolvedOptions().timeZone;
    if (own !== "UTC") menu.add(new Option(`${own} (this browser)`, own));
    Intl.supportedValuesOf("timeZone").forEach((zone) => menu.add(new Option(zone)));
  }

  const closeMenus = (except) => document.querySelectorAll(".menu[open]").forEach((menu) => (menu.open = menu === except));

  document.addEventListener("click", async (event) => {
    closeMenus(event.target.closest(".menu"));
    const control = event.target.closest("a, button, summary");
    if (!control) return;
    if (control.id === "theme") switchTheme();
    if (control.id === "range") offerZones();
    const staysOnPage = control.pathname === location.pathname && control.origin === location.origin && !control.hash;
    if (staysOnPage && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
      event.preventDefault();
      await panels.go(control.href);
      if (control.matches(".chip, .name, footer .button, [aria-label^=Backtest]")) scrollTo(0, 0);
    }
  });

  document.addEventListener("change", ({ target }) => {
    if (target.dataset.zones) panels.go(panels.withParameters(target.dataset.zones, { tz: target.value }));
    if (target.dataset.navigate) panels.go(panels.withParameters(target.dataset.navigate, { [target.name]: target.value }));
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.dataset.send && !form.dataset.navigate) return;
    event.preventDefault();
    if (form.dataset.send) sendForm(form);
    else panels.go(panels.withParameters(form.dataset.navigate, Object.fromEntries(new FormData(form))));
  });

  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
    if (event.key === "Escape" && document.querySelector(".menu[open]")) {
      closeMenus();
      document.getElementById("range").focus();
    }
  });
})();
