// Offers tables, columns, functions and keywords for the word that is being typed in the SQL editor.
function completeWords(editor, list, insert) {
  const KEYWORDS = ["SELECT", "FROM", "WHERE", "GROUP BY", "ORDER BY", "HAVING", "LIMIT", "DISTINCT", "WITH", "JOIN", "LEFT JOIN", "USING",
    "UNION ALL", "BETWEEN", "INTERVAL", "LIKE", "AND", "NOT", "DESC", "OVER", "PARTITION BY", "DESCRIBE", "EXPLAIN", "SHOW TABLES"];
  const MOST = 8;
  let schema = { tables: {}, functions: [] };
  let offered = [];
  let chosen = 0;
  let browsing = false;
  let start = 0;

  function candidates(before) {
    const words = (names, kind) => names.map((text) => ({ text, kind }));
    const tables = Object.keys(schema.tables);
    if (/\b(from|join|describe)\s+$/i.test(before)) return words(tables, "table");
    const named = tables.filter((table) => new RegExp(`\\b${table}\\b`).test(editor.value));
    const columns = (named.length ? named : tables).flatMap((table) => Object.entries(schema.tables[table]));
    return [
      ...[...new Map(columns.toReversed())].toReversed().map(([text, type]) => ({ text, kind: type.split("(")[0] })),
      ...words(KEYWORDS, "keyword"),
      ...words(schema.functions.filter((name) => !KEYWORDS.includes(name.toUpperCase())), "function"),
    ];
  }

  // Where the text before `start` ends, measured in a hidden copy of the editor.
  function placeList() {
    const style = getComputedStyle(editor);
    const copy = Object.assign(document.createElement("div"), { textContent: editor.value.slice(0, start) });
    const mark = copy.appendChild(Object.assign(document.createElement("span"), { textContent: editor.value[start] }));
    Object.assign(copy.style, { position: "absolute", top: 0, visibility: "hidden", whiteSpace: "pre-wrap", overflowWrap: "break-word" });
    Object.assign(copy.style, { font: style.font, padding: style.padding, boxSizing: "border-box", width: `${editor.clientWidth}px` });
    editor.after(copy);
    list.style.top = `${mark.offsetTop + mark.offsetHeight + 4 - editor.scrollTop}px`;
    list.style.left = `${Math.max(0, Math.min(mark.offsetLeft - 12, editor.clientWidth - list.offsetWidth))}px`;
    copy.remove();
  }

  function show(words) {
    offered = words;
    list.hidden = !words.length;
    list.replaceChildren(...words.map(({ text, kind }, index) => {
      const item = Object.assign(document.createElement("li"), { id: `completion-${index}`, role: "option", textContent: text });
      item.append(" ", Object.assign(document.createElement("span"), { className: "faint", textContent: kind }));
      item.ariaSelected = index === chosen;
      return item;
    }));
    if (!words.length) return editor.removeAttribute("aria-activedescendant");
    editor.setAttribute("aria-activedescendant", `completion-${chosen}`);
    placeList();
  }

  function offer(shortest) {
    const before = editor.value.slice(0, editor.selectionEnd);
    const typed = before.slice(-80).match(/\w*$/)[0].toLowerCase();
    const inTextOrComment = /'|--/.test(before.replace(/'(?:\\.|[^'\\])*'|--.*\n/g, ""));
    [start, chosen, browsing] = [before.length - typed.length, 0, false];
    if (typed.length < shortest || inTextOrComment) return show([]);
    const fitting = candidates(before.slice(0, start).slice(-80)).filter(({ text }) => text.toLowerCase().startsWith(typed));
    const isWhole = fitting.some(({ text }) => text.toLowerCase() === typed);
    show(isWhole && shortest ? [] : fitting.slice(0, MOST));
  }

  function accept({ text, kind }) {
    editor.setSelectionRange(start, editor.selectionEnd);
    insert(kind === "function" ? `${text}()` : text);
    if (kind === "function") editor.selectionEnd -= 1;
    show([]);
  }

  // Enter still starts a line, unless the arrow keys have chosen a word.
  editor.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const plain = !(event.ctrlKey || event.metaKey || event.shiftKey);
    if (event.key === " " && event.ctrlKey) offer(0);
    else if (!offered.length) return;
    else if (step) {
      [chosen, browsing] = [(chosen + step + offered.length) % offered.length, true];
      show(offered);
    } else if (plain && (event.key === "Tab" || (event.key === "Enter" && browsing))) accept(offered[chosen]);
    else return show([]);
    event.preventDefault();
  });
  editor.addEventListener("input", (event) => (/^(insertText|deleteContent)/.test(event.inputType) ? offer(2) : show([])));
  for (const name of ["blur", "pointerdown"]) editor.addEventListener(name, () => show([]));
  list.addEventListener("pointerdown", (event) => {
    event.preventDefault();
    const word = offered[[...list.children].indexOf(event.target.closest("li"))];
    if (word) accept(word);
  });
  editor.addEventListener("focus", async () => {
    const response = await fetch("/api/panels/schema");
    if (!response.ok) return;
    schema = await response.json();
    schema.functions.sort((a, b) => a.length - b.length);
  }, { once: true });
}
