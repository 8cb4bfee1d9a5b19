// The form for overrides with its preview, and the deny list's ticks.
(() => {
  const form = () => document.getElementById("override");
  let previewing, typing;

  // One for each subject. Those are JSON, because HTML would change a caller's control characters.
  function orders() {
    const subjects = [...form().querySelectorAll("[data-subject]:checked")].map((box) => JSON.parse(box.dataset.subject));
    const typed = document.getElementById("typed").value.trim();
    if (typed) subjects.push({ [document.getElementById("kind").value]: typed });
    const terms = Object.fromEntries(new FormData(form()));
    return subjects.map((subject) => ({ ...terms, ...subject }));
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
    if (!asked.length) return say(box, "nothing", "Tick or type a caller.");
    if (!box.children.length) say(box, "nothing", "Looking through the last 30 days…");
    try {
      const response = await panels.send("POST", box.dataset.preview, asked, signal);
      if (!response.ok) throw new Error(await panels.problemOf(response));
      box.innerHTML = await response.text();
    } catch (error) {
      if (error.name === "AbortError") return;
      say(box, "problem", `No preview: ${error instanceof TypeError ? "the server does not answer." : error.message}`);
    }
    box.ariaBusy = "false";
  }

  async function save() {
    const [button, problem] = ["button", ".problem"].map((selector) => form().querySelector(selector));
    const asked = orders();
    button.disabled = true;
    const response = asked.length ? await panels.send("POST", "/api/overrides", asked).catch(() => null) : null;
    button.disabled = false;
    if (response?.ok) return location.assign(form().dataset.then);
    if (response) problem.textContent = await panels.problemOf(response);
    else problem.textContent = asked.length ? "The server does not answer." : "Tick or type a caller.";
    problem.hidden = false;
  }

  // The URL keeps how the ticks differ from the proposal.
  function noteTicks() {
    const changed = (name, state) => [...document.querySelectorAll(`[data-tick=${name}]${state}`)].map((box) => box.value).join();
    const ticks = { tick: changed("tick", ":checked"), untick: changed("untick", ":not(:checked)") };
    for (const link of document.querySelectorAll("a[data-ticks], a.json[href*='/deny-list']")) {
      link.href = panels.withParameters(link.href, ticks);
    }
    history.replaceState(null, "", panels.withParameters(location.href, ticks));
  }

  document.addEventListener("input", ({ target }) => {
    if (target.dataset.tick) noteTicks();
    if (!target.closest("#override") || ["reason", "duration", "limit"].includes(target.name)) return;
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
  document.addEventListener("page:replaced", preview);
  preview();
})();
