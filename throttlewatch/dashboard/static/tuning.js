// Each slider says how many keys a candidate limit would touch and which, colours their bars, and keeps its place in the URL.
(() => {
  function show(slider) {
    const limits = JSON.parse(slider.dataset.limits);
    const output = slider.nextElementSibling;
    output.children[0].textContent = limits[slider.value].toLocaleString("en");
    output.children[1].textContent = JSON.parse(slider.dataset.touched)[slider.value];
    slider.ariaValueText = output.textContent;
    const list = slider.closest(".advice").querySelector(".touched");
    const names = [...list.querySelectorAll("[data-peak]")];
    names.forEach((name) => (name.hidden = Number(name.dataset.peak) <= limits[slider.value]));
    const count = JSON.parse(slider.dataset.counts)[slider.value];
    list.querySelector(".others").hidden = names.filter((name) => !name.hidden).length >= count;
    list.hidden = !count;
    const [chart] = charts.within(slider.closest(".advice"));
    const figure = JSON.parse(chart.dataset.figure);
    figure.data[0].marker.color = limits.map((_, at) => (at > slider.value ? "var(--rejected)" : "var(--requests)"));
    chart.dataset.figure = JSON.stringify(figure);
  }

  document.addEventListener("panel:loaded", ({ target }) => {
    for (const slider of target.querySelectorAll(".candidate input")) {
      const chosen = JSON.parse(slider.dataset.limits).indexOf(Number(new URL(location).searchParams.get(slider.name)));
      if (chosen >= 0) slider.value = chosen;
      show(slider);
    }
  });

  document.addEventListener("input", ({ target: slider }) => {
    if (!slider.matches(".candidate input")) return;
    show(slider);
    charts.drawAll(slider.closest(".advice"));
    const limit = JSON.parse(slider.dataset.limits)[slider.value];
    history.replaceState(null, "", panels.withParameters(location.href, { [slider.name]: limit }));
  });
})();
