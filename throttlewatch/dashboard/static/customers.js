// Copies a sentence for support. Without HTTPS there is no clipboard, so the sentence is selected for the keyboard.
document.addEventListener("click", async ({ target: button }) => {
  if (!button.matches("[data-copy]")) return;
  const sentence = button.nextElementSibling;
  try {
    await navigator.clipboard.writeText(sentence.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(sentence);
    button.textContent = "Selected: copy it now";
  }
});
