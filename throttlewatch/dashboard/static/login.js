// A login link carries its token in the fragment, which browsers send to no server.
function logInFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  const form = document.querySelector("form");
  form.elements.token.value = token;
  form.submit();
}

addEventListener("hashchange", logInFromLink);
logInFromLink();
