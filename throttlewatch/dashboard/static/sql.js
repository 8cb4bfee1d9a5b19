// Runs the editor's query. It is sent as a body, since URLs hold little; the address bar gets it too where it fits.
(() => {
  const LONGEST_URL = 6000;
  const [root, editor, result, example, cancel] = ["console", "sql", "result", "example", "cancel"].map((id) => document.getElementById(id));
  let shown = "";
  let running;
  let saving;

  const fits = (url) => url.href.length <= LONGEST_URL;
  const note = (className, role, textContent) => Object.assign(document.createElement("p"), { className, role, textContent });
  const problem = (error) => note("problem", "alert", error instanceof TypeError ? "The server does not answer." : error.message);
  const fitEditor = () => (editor.rows = Math.min(24, Math.max(8, editor.value.split("\n").length + 1)));

  // As if typed, so that it can be undone.
  function insert(text) {
    editor.focus();
    document.execCommand("insertText", false, text);
  }

  function remember(how) {
    clearTimeout(saving);
    const url = panels.withParameters(location.href, { sql: shown });
    document.getElementById("unlinked").hidden = fits(url);
    history[how]({ sql: shown, typed: editor.value }, "", fits(url) ? url : panels.withParameters(url, { sql: "" }));
  }

  function selectFault() {
    const { line, column, length } = result.querySelector(".place")?.dataset ?? {};
    if (!line || editor.value !== shown) return;
    const lines = editor.value.split("\n");
    const offset = (characters) => [...lines.slice(0, line - 1), [...lines[line - 1]].slice(0, characters).join("")].join("\n").length;
    editor.focus({ preventScroll: true });
    editor.setSelectionRange(offset(column - 1), offset(column - 1 + Number(length)));
  }

  async function run(sql, { isExample = false } = {}) {
    running?.abort();
    const own = (running = new AbortController());
    shown = sql;
    [result.hidden, cancel.hidden, example.hidden] = [!sql, !sql, !isExample];
    if (!sql) return;
    example.querySelector("pre").textContent = isExample ? sql : "";
    result.ariaBusy = "true";
    result.replaceChildren(note("nothing", "status", "Running…"));
    try {
      const response = await panels.send("POST", "/panels/result", sql, own.signal);
      if (!response.ok) throw new Error(await panels.problemOf(response));
      result.innerHTML = await response.text();
      selectFault();
    } catch (error) {
      if (running !== own) return;
      result.replaceChildren(own.signal.aborted ? note("nothing", "status", "Cancelled.") : problem(error));
    }
    if (document.activeElement === cancel) editor.focus({ preventScroll: true });
    cancel.hidden = true;
    result.ariaBusy = "false";
    result.scrollIntoView({ block: "nearest" });
  }

  function start(sql, options) {
    const isNew = sql !== shown;
    run(sql, options);
    remember(isNew ? "pushState" : "replaceState");
  }

  // An example never takes the place of text that the history does not hold.
  function openExample(sql) {
    const isExample = Boolean(editor.value.trim()) && editor.value !== shown;
    if (!isExample) {
      remember("replaceState");
      editor.value = sql;
      fitEditor();
    }
    start(sql, { isExample });
  }

  function restore() {
    clearTimeout(saving);
    const sql = history.state?.sql ?? new URLSearchParams(location.search).get("sql") ?? "";
    editor.value = history.state?.typed ?? sql;
    fitEditor();
    if (sql !== shown) run(sql);
    remember("replaceState");
  }

  editor.form.addEventListener("submit", (event) => {
    event.preventDefault();
    start(editor.value);
  });

  editor.addEventListener("input", () => {
    fitEditor();
    clearTimeout(saving);
    saving = setTimeout(remember, 400, "replaceState");
  });

  // Captured, so that it comes before the handler that follows links.
  document.addEventListener("click", (event) => {
    const control = event.target.closest("a, button");
    if (!control || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (control === cancel) running.abort();
    else if (control.matches(".place")) selectFault();
    else if (control.dataset.insert) insert(control.dataset.insert);
    else if (control.matches("[data-example]")) openExample(new URLSearchParams(control.search).get("sql"));
    else if (control.dataset.download) panels.download(control, control.dataset.download, shown);
    else if (control.id === "edit-example") {
      editor.select();
      insert(shown);
      example.hidden = true;
    } else return;
    event.preventDefault();
    event.stopPropagation();
  }, true);

  // Another range brings a new page, into which the editor and its result move as they are.
  new MutationObserver(() => {
    if (root.isConnected) return;
    document.getElementById("console").replaceWith(root);
    remember("replaceState");
  }).observe(document.body, { childList: true });

  addEventListener("popstate", () => (history.state || !location.hash) && restore());
  completeWords(editor, document.getElementById("completions"), insert);
  restore();
})();
