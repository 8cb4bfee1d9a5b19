// The form for overrides with its preview, and the deny list's ticks.
(() => {
  const form = () => document.getElementById("override");
  const listed = location.hash.slice(1).split(",").filter((ip) => /^[\da-f]*[.:][\da-f.:/]*$/i.test(ip));
  const effects = () => document.getElementById("effects");
  let previewing, typing;

  // One for each subject. Those are JSON, because HTML would change a caller's control characters.
  function orders() {
    const subjects = [...form().querySelectorAll("[data-subject]:checked")].map((box) => JSON.parse(box.dataset.subject));
    const typed = document.getElementById("typed").value.trim();
    if (typed) subjects.push({ [document.getElementById("kind").value]: typed });
    document.getElementById("scope").hidden = subjects.length > 0 && subjects.every((subject) => subject.policy);
    const terms = Object.fromEntries(new FormData(form()));
    const choices = [...form().querySelectorAll("[data-choice]:checked")].map((box) => JSON.parse(box.dataset.choice));
    return subjects.map((subject) => Object.assign({}, terms, subject, ...choices));
  }

  function say(box, className, textContent) {
    box.replaceChildren(Object.assign(document.createElement("p"), { className, textContent }));
  }

  async function preview() {
    previewing?.abort();
    if (!form()) return;
    const box = document.querySelector("[data-preview]");
    const { signal } = (previewing = new AbortController());
    const asked = orders();
    box.ariaBusy = String(asked.length > 0);
    if (!asked.length) effects().replaceChildren();
    if (!asked.length) return say(box, "nothing", "Tick or type a caller.");
    if (!box.children.length) say(box, "nothing", "Looking through the last 30 days…");
    try {
      const response = await panels.send("POST", box.dataset.preview, asked, signal);
      if (!response.ok) throw new Error(await panels.problemOf(response));
      box.innerHTML = await response.text();
      // A choice stays ticked only while it is about the same thing.
      const chosen = [...effects().querySelectorAll(":checked")].map((choice) => choice.value);
      keepingPlace(effects(), () => effects().replaceChildren(box.firstElementChild));
      effects().querySelectorAll("input").forEach((choice) => (choice.checked = chosen.includes(choice.value)));
    } catch (error) {
      if (error.name === "AbortError") return;
      say(box, "problem", `No preview: ${error instanceof TypeError ? "the server does not answer." : error.message}`);
    }
    box.ariaBusy = "false";
  }

  async function save() {
    const [button, problem] = ["button", "#refusal"].map((selector) => form().querySelector(selector));
    const asked = orders();
    button.disabled = true;
    const response = asked.length ? await panels.send("POST", "/api/overrides", asked).catch(() => null) : null;
    if (response?.ok) return finish((await response.json()).flatMap((made) => made.notes));
    button.disabled = false;
    if (response) problem.textContent = (await panels.problemOf(response)).replace(" (`force` saves it anyway)", "");
    else problem.textContent = asked.length ? "The server does not answer." : "Tick or type a caller.";
    problem.hidden = false;
    preview();
  }

  // What it replaced or left in force is said, since another tab may have changed that since the preview.
  function finish(notes) {
    if (!notes.length) return location.assign(form().dataset.then);
    const saved = document.getElementById("saved");
    saved.querySelector("div").replaceChildren(...notes.map((textContent) => Object.assign(document.createElement("p"), { textContent })));
    saved.hidden = false;
    form().remove();
    saved.querySelector("a").focus();
  }

  const addresses = (state) => [...document.querySelectorAll(`[data-tick]${state}`)].map((box) => box.value);

  // The URL keeps each choice, also while its address is out of view.
  function noteTick(box) {
    const changed = (name, isIn) => {
      const others = (new URL(location.href).searchParams.get(name)?.split(",") ?? []).filter((each) => each !== box.value);
      return (isIn ? [...others, box.value] : others).join();
    };
    pages.note({ tick: changed("tick", box.checked), untick: changed("untick", !box.checked) });
    const link = document.querySelector("[data-deny-form]");
    if (link) link.hash = addresses(":checked").join();
  }

  // The deny list's addresses come after the `#`, since a thousand are too long for a proxy's request line.
  function listAddresses() {
    const template = document.getElementById("listed");
    if (!template || !listed.length) return;
    const fieldset = template.content.cloneNode(true);
    const model = fieldset.querySelector("label");
    model.replaceWith(...listed.map((ip) => {
      const label = model.cloneNode(true);
      label.querySelector("input").dataset.subject = JSON.stringify({ ip });
      label.querySelector("bdi").textContent = ip;
      return label;
    }));
    template.replaceWith(fieldset);
  }

  document.addEventListener("click", ({ target }) => {
    if (target.dataset.denyFile) panels.download(target, target.dataset.denyFile, { ticked: addresses(":checked"), unticked: addresses(":not(:checked)") });
    if (target.matches("[data-reload]")) panels.reloadAll();
  });
  document.addEventListener("input", ({ target }) => {
    if (target.matches("[data-tick]")) noteTick(target);
    if (!target.closest("#override") || target.name === "reason") return;
    if (!target.dataset.choice) effects().querySelectorAll("[data-choice*=force]").forEach((box) => (box.checked = false));
    document.getElementById("refusal").hidden = true;
    document.querySelector("[data-preview]").ariaBusy = "true";
    previewing?.abort();
    clearTimeout(typing);
    typing = setTimeout(preview, target.type === "text" ? 500 : 100);
  });
  document.addEventListener("submit", (event) => {
    if (event.target !== form()) return;
    event.preventDefault();
    save();
  });
  const start = () => (listAddresses(), preview());
  document.addEventListener("page:replaced", start);
  start();
})();
