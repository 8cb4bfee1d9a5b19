// Keeps the reader's place while a part of the page is replaced.
const keepingPlace = (() => {
  const CONTROLS = "a, button, select, input, textarea, summary, [tabindex]";
  const TEXT_FIELDS = ":is(textarea, input:is(:not([type]), [type=text], [type=search])):not(.menu *)";
  const within = (root, selector) => [...root.querySelectorAll(selector)];

  // Each of these notes something, and returns the function that gives it to the elements that took the old ones' place.
  function typedText(root) {
    const typed = within(root, TEXT_FIELDS).filter((field) => field.value !== field.defaultValue || field === document.activeElement);
    const key = (field) => field.id || field.name;
    return () => {
      for (const old of typed) {
        const field = within(root, TEXT_FIELDS).find((other) => key(other) === key(old));
        if (field?.defaultValue !== old.defaultValue) continue; // The new URL says what belongs here.
        field.value = old.value;
        field.setSelectionRange(old.selectionStart, old.selectionEnd);
      }
    };
  }

  function openSections(root) {
    const ids = within(root, "details[open][id]").map((details) => details.id);
    return () => ids.forEach((id) => document.getElementById(id)?.setAttribute("open", ""));
  }

  function scrollOffsets(root) {
    const offsets = within(root, ".scroll").map((box) => [box.scrollLeft, box.scrollTop]);
    return () => within(root, ".scroll").forEach((box, index) => offsets[index] && box.scrollTo(...offsets[index]));
  }

  function focus(root) {
    const focused = document.activeElement.closest(".menu")?.querySelector("summary") ?? document.activeElement;
    const position = within(root, CONTROLS).indexOf(focused);
    const same = (control) => (focused.id ? control.id === focused.id : control.textContent === focused.textContent);
    return () => {
      if (position < 0) return;
      const controls = within(root, CONTROLS);
      const atPosition = controls[position];
      const paging = focused.closest(".pager") && within(root, ".pager .button").at(-1);
      const heir = focused.isConnected ? focused : [atPosition, ...controls].find((control) => control && same(control));
      (heir || paging || atPosition)?.focus({ preventScroll: true });
    };
  }

  return (root, change) => {
    const restorers = [typedText, openSections, scrollOffsets, focus].map((note) => note(root));
    change();
    restorers.forEach((restore) => restore());
  };
})();
