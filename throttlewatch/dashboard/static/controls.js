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

  // Without HTTPS there is no clipboard to write to, but a selection can be copied.
  function copy(button) {
    const field = Object.assign(document.createElement("textarea"), { value: button.dataset.copy });
    button.after(field);
    field.select();
    button.textContent = document.execCommand("copy") ? "Copied" : "The browser refused";
    field.remove();
    button.focus();
  }

  function switchTheme() {
    const root = document.documentElement;
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = isDark ? "light" : "dark";
    document.cookie = `theme=${root.dataset.theme}; path=/; max-age=31536000; samesite=lax`;
    charts.drawAll();
  }

  function offerZones() {
    const list = document.getElementById("zones");
    if (list.options.length > 1) return;
    const own = Intl.DateTimeFormat().resolvedOptions().timeZone;
    if (own !== "UTC") list.append(new Option("This browser's", own));
    list.append(...Intl.supportedValuesOf("timeZone").filter((zone) => zone !== own).map((zone) => new Option("", zone)));
  }

  // A time that stays within its hour keeps its offset, since an hour comes twice when the clocks go back.
  function valueOf(field) {
    const hour = (time) => time.slice(0, "2027-01-31T10".length);
    return field.dataset.offset && hour(field.value) === hour(field.defaultValue) ? field.value + field.dataset.offset : field.value;
  }

  // The server names parameters in backticks. The reader knows them by their fields' labels.
  function showRefusal(form, message) {
    const fieldOf = (name) => form.elements.namedItem(name);
    const problem = form.querySelector(".problem");
    problem.textContent = message.replace(/`(\w+)`/g, (quoted, name) => fieldOf(name)?.labels[0]?.textContent.trim() ?? quoted);
    problem.hidden = false;
    const faulty = fieldOf(message.match(/`(\w+)`/)?.[1]);
    for (const field of form.elements) field.ariaInvalid = String(field === faulty);
    faulty?.focus();
  }

  async function navigateByForm(form) {
    const changes = Object.fromEntries([...form.elements].filter((field) => field.name).map((field) => [field.name, valueOf(field)]));
    const onRefusal = form.querySelector(".problem") && ((message) => showRefusal(form, message));
    if (await pages.go(form.dataset.navigate, { origin: form, changes, onRefusal })) reveal(form);
  }

  // Scrolls to what a control has changed: the start of its list, the element that it names, or the top of the page.
  function reveal(control) {
    const list = control.closest(".pager") && document.querySelector(".pager")?.closest(".card");
    if (list?.getBoundingClientRect().top < 0) list.scrollIntoView();
    else if (control.dataset.reveal) document.getElementById(control.dataset.reveal).scrollIntoView();
    else if (control.matches(".name")) scrollTo(0, 0);
  }

  // Following the link would add a step to the history that shows nothing new.
  function skipTo(selector) {
    const target = [...document.querySelectorAll(selector)].at(-1);
    target.closest(".card, main").scrollIntoView();
    target.focus({ preventScroll: true });
  }

  const closeMenus = (except) => document.querySelectorAll(".menu[open]").forEach((menu) => (menu.open = menu === except));

  document.addEventListener("click", async (event) => {
    closeMenus(event.target.closest(".menu"));
    const control = event.target.closest("a, button, summary");
    if (!control) return;
    // By the second click of a double click, the panel may show another button in the first one's place.
    if (event.detail > 1 && control.form?.dataset.send) return event.preventDefault();
    if (control.id === "theme") switchTheme();
    if (control.dataset.copy) copy(control);
    if (control.id === "range") offerZones();
    if (control.matches("a[download]")) {
      event.preventDefault();
      return panels.download(control, control.href);
    }
    const staysOnPage = control.pathname === location.pathname && control.origin === location.origin;
    if (!staysOnPage || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    if (control.hash && !control.dataset.skip) return;
    event.preventDefault();
    if (control.dataset.skip) skipTo(control.dataset.skip);
    else if (await pages.go(control.href, { origin: control })) reveal(control);
  });

  document.addEventListener("change", ({ target: menu }) => {
    if (menu.dataset.navigate) pages.go(menu.dataset.navigate, { origin: menu, changes: { [menu.name]: menu.value } });
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.dataset.send && !form.dataset.navigate) return;
    event.preventDefault();
    (form.dataset.send ? sendForm : navigateByForm)(form);
  });

  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
    if (event.key === "Escape" && document.querySelector(".menu[open]")) {
      closeMenus();
      document.getElementById("range").focus();
    }
  });
})();
