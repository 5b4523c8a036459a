// Draws the report's charts and its episode browser. Users' text only ever goes into text nodes.

const ACTIONS = { export: true, source: false, compiled: false, editor: false };
// Pixels: beside a chart for its menu, beside a panel for its axis, for a legend, and of a panel at the least.
const MENU = 40, AXIS = 75, LEGEND = 230, NARROWEST = 130;

// A chart is laid out again for the room that it has, and never scaled, so its text keeps its size.
// Its legend goes beneath it, its panels take fewer columns, and then they narrow.
async function drawChart(place, json, room) {
  const sizeOf = (panel) => panel.spec ?? panel;
  let spec = JSON.parse(json);
  const usual = sizeOf(spec.concat[0]).width, most = Math.min(spec.columns, spec.concat.length);
  const isTight = room < most * (usual + AXIS) + LEGEND;
  let columns = Math.max(Math.min(most, Math.floor(room / (0.75 * usual + AXIS))), 1);
  let width = Math.min(usual, Math.floor(room / columns) - AXIS), drawn;
  for (let tries = 0; tries < 6; tries++) {
    spec = Object.assign(JSON.parse(json), { columns });
    for (const panel of spec.concat) sizeOf(panel).width = width;
    if (isTight) Object.assign(spec.config.legend, { orient: "bottom", columns: Math.floor(room / 300) });
    drawn?.finalize();
    drawn = await vegaEmbed(place, spec, { actions: ACTIONS, renderer: "svg" });
    const excess = place.querySelector("svg.marks").width.baseVal.value - room;
    const narrower = width - Math.ceil(excess / columns);
    if (excess <= 0 || (columns === 1 && width <= NARROWEST)) break;
    if (narrower < NARROWEST && columns > 1) [columns, width] = [columns - 1, usual];
    else width = Math.max(narrower, NARROWEST);
  }
  return drawn;
}

for (const data of document.querySelectorAll("script[type='application/json']")) {
  const frame = data.previousElementSibling, place = frame.firstChild;
  let drawing = Promise.resolve(), drawnFor;
  new ResizeObserver(() => {
    drawing = drawing.then(async (drawn) => {
      if (frame.clientWidth === drawnFor) return drawn;
      drawn?.finalize();
      drawn = await drawChart(place, data.textContent, (drawnFor = frame.clientWidth) - MENU);
      frame.dataset.width = drawnFor;
      return drawn;
    }).catch((error) => {
      place.textContent = `This chart could not be drawn: ${error}`;
    });
  }).observe(frame);
}

const COLUMNS = {
  run: "run", group: "group", env: "env", episode: "episode", earned: "return",
  length: "length", ending: "ending", ended: "ended at", why: "held as",
};
const NUMERIC = new Set(["episode", "earned", "length", "ended"]);
const COLOURS = ["#4c78a8", "#f58518", "#54a24b", "#e45756", "#b279a2"];
const WIDTH = 1000, HEIGHT = 100;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function written(value, digits = 5) {
  if (typeof value !== "number") return value ?? "–";
  return value.toLocaleString("en-US", Number.isInteger(value) ? {} : { maximumSignificantDigits: digits });
}

// The last place in the rising `steps` that is not beyond `step`.
function placeOf(steps, step) {
  return Math.max(steps.findLastIndex((each) => each <= step), 0);
}

function browser(root, episodes) {
  const differs = (name) => episodes.some((each) => each[name] !== episodes[0][name]);
  const isUseful = { env: differs("env"), group: differs("group") && episodes.some((each) => each.group !== each.run) };
  const names = Object.keys(COLUMNS).filter((name) => isUseful[name] ?? true);
  const order = { name: "earned", direction: -1 };
  const search = element("input", { type: "search", name: "text", placeholder: "episode number or words", oninput: list });
  search.onkeydown = (event) => {
    if (event.key === "Enter") body.firstChild?.click();
  };
  const absent = element("p", { role: "status" });
  const [least, most] = ["least", "most"].map((name) => element("input", { type: "number", name, step: "any", oninput: list }));
  const count = element("span", { className: "count" });
  const body = element("tbody");
  const detail = element("div", { className: "detail" });
  let chosen, close;

  const headings = names.map((name) => {
    const sort = () => {
      order.direction = order.name === name ? -order.direction : 1;
      order.name = name;
      list();
    };
    return element("th", { className: NUMERIC.has(name) ? "number" : "" }, element("button", { onclick: sort }, COLUMNS[name]));
  });
  const rows = new Map(episodes.map((episode) => {
    const cells = names.map((name) => element(
      "td", { className: NUMERIC.has(name) ? "number" : String(episode[name]).length > 20 ? "prose" : "" },
      name === "episode" ? String(episode[name]) : written(episode[name]),
    ));
    const row = element("tr", { tabIndex: 0, onclick: () => open(episode) }, ...cells);
    row.onkeydown = (event) => {
      const act = {
        ArrowDown: () => row.nextSibling?.focus(), ArrowUp: () => row.previousSibling?.focus(), Enter: row.onclick, " ": row.onclick,
      }[event.key];
      if (act) event.preventDefault();
      act?.();
    };
    return [episode, row];
  }));

  function choose(episode) {
    if (episode === chosen) return;
    rows.get(chosen)?.classList.remove("chosen");
    rows.get((chosen = episode)).classList.add("chosen");
    close?.();
    close = show(detail, episode);
  }

  function open(episode) {
    choose(episode);
    const { top } = detail.getBoundingClientRect();
    if (top < 0 || top > innerHeight / 2) detail.scrollIntoView({ block: top < 0 ? "start" : "nearest" });
  }

  // A whole number is an episode's. Other words are sought in its labels, and so is a phrase such as "seed 3".
  function isSought(episode) {
    const sought = search.value.trim().toLowerCase(), isNumber = (word) => /^\d[\d,]*$/.test(word);
    const labels = ["run", "group", "env", "ending", "why"].map((name) => episode[name]).join("\n").toLowerCase();
    const has = (word) => (isNumber(word) ? word.replaceAll(",", "") === String(episode.episode) : labels.includes(word));
    return has(sought) || sought.split(/\s+/).every(has);
  }

  function matches(episode) {
    const within = (bound, sign) => bound.value === "" || (episode.earned !== null && sign * (episode.earned - bound.value) >= 0);
    return isSought(episode) && within(least, 1) && within(most, -1);
  }

  function compare({ [order.name]: a }, { [order.name]: b }) {
    if (a === null || b === null) return (a === null) - (b === null);
    return order.direction * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
  }

  function list() {
    const listed = episodes.filter(matches).sort(compare);
    body.replaceChildren(...listed.map((episode) => rows.get(episode)));
    count.textContent = `${listed.length} of ${episodes.length}`;
    absent.textContent = listed.length ? "" : "None of the episodes that this page holds matches.";
    headings.forEach((heading, place) => {
      heading.ariaSort = names[place] !== order.name ? "none" : order.direction > 0 ? "ascending" : "descending";
    });
    return listed;
  }

  const labelled = (text, input) => element("label", {}, `${text} `, input);
  const filters = element("div", { className: "controls" }, labelled("Find", search), labelled("Return from", least), labelled("to", most), count);
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  const help = element("p", {}, "Find takes an episode's number, or words of its run, group, environment, ending or “held as”, which says why this page holds it. Click a row, or press Enter on it, to open it.");
  root.append(element("div", { className: "list" }, filters, help, element("div", { className: "scroll" }, table), absent), detail);
  choose(list()[0]);
}

// Fills `detail` with one episode, and returns a function that stops its playing.
function show(detail, episode) {
  const { frames, final } = episode, last = episode.steps.at(-1);
  const steps = final === null ? episode.steps : [...episode.steps, final];
  const panels = episode.panels.map((lines) => lines.map((line) => ({ ...line, values: [...line.values, ...line.final] })));
  const first = steps[0], span = Math.max(steps.at(-1) - first, 1);
  const x = (step) => ((step - first) / span) * WIDTH;
  const views = [
    ...(frames ? [frameView(frames, final)] : []),
    ...Object.entries(episode.words).map(([name, words]) => wordView(name, words)),
    ...panels.map((lines) => lineView(lines, steps, x, (share) => moveTo(placeOf(steps, first + share * span + 0.5)))),
  ];
  const slider = element("input", { type: "range", min: 0, max: steps.length - 1, value: 0, ariaLabel: "step" });
  const position = element("span", { className: "position" });
  const play = element("button", { className: "play" }, "Play");
  let timer;

  function moveTo(place) {
    slider.value = place;
    position.textContent = steps[place] === final ? "final state" : `step ${written(steps[place])} of ${written(last)}`;
    for (const view of views) view.moveTo(place, steps[place]);
  }

  function stop() {
    timer = clearInterval(timer);
    play.textContent = "Play";
  }

  slider.oninput = () => moveTo(slider.valueAsNumber);
  play.onclick = () => {
    if (timer) return stop();
    if (slider.value === slider.max) moveTo(0);
    play.textContent = "Pause";
    timer = setInterval(() => (slider.value === slider.max ? stop() : moveTo(slider.valueAsNumber + 1)), 50);
  };
  const remarks = [`Return ${written(episode.earned)}, length ${written(episode.length)}, ${episode.ending}.`, ...episode.remarks];
  if (final === null) remarks.push("It has no final state.");
  detail.replaceChildren(
    element("h3", {}, `Episode ${episode.episode} of ${episode.run}`),
    element("p", {}, remarks.join(" ")),
    element("p", {}, episode.env || frames ? "To watch it again:" : "To watch it again, add the id of its environment, which the run does not name, to:"),
    element("code", {}, episode.command),
    element("div", { className: "controls" }, play, slider, position),
    ...views.map((view) => view.node),
  );
  moveTo(0);
  return stop;
}

function lineView(lines, steps, x, pointAt) {
  const known = lines.flatMap((line) => line.values).filter((value) => value !== null);
  const low = Math.min(...known), high = Math.max(...known);
  const y = (value) => (high > low ? ((high - value) / (high - low)) * HEIGHT : HEIGHT / 2);
  const paths = lines.map(({ values }, number) => {
    const isWhole = values.every(Number.isInteger);
    const moves = values.map((value, place) => {
      if (value === null) return "";
      const across = x(steps[place]), down = y(value);
      if ((values[place - 1] ?? null) === null) return `M${across},${down}h0`;
      return isWhole ? `H${across}V${down}` : `L${across},${down}`;
    });
    // The last action and reward hold until the final state.
    if (isWhole) moves.push(`H${WIDTH}`);
    return shape("path", { d: moves.join(""), stroke: COLOURS[number] });
  });
  const zero = low < 0 && high > 0 ? [shape("path", { d: `M0,${y(0)}H${WIDTH}`, stroke: "#d8dce1" })] : [];
  const cursor = shape("path", { stroke: "#1f2328", class: "cursor" });
  const chart = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, ...zero, ...paths, cursor);
  chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    pointAt((event.clientX - box.left) / box.width);
  };
  const readings = lines.map(() => element("b"));
  const labels = lines.map(({ name }, number) => {
    const label = element("div", {}, element("span", {}, name), readings[number]);
    if (lines.length > 1) label.style.color = COLOURS[number];
    return label;
  });
  const ends = (high > low ? [high, low] : known.slice(0, 1)).map((value) => element("span", {}, lines[0].choices?.[value] ?? written(value, 3)));
  return {
    node: element("div", { className: "panel" }, element("div", { className: "names" }, ...labels), chart, element("div", { className: "ends" }, ...ends)),
    moveTo(place, step) {
      cursor.setAttribute("d", `M${x(step)},0V${HEIGHT}`);
      lines.forEach(({ values, choices }, number) => (readings[number].textContent = choices?.[values[place]] ?? written(values[place])));
    },
  };
}

function wordView(name, words) {
  const text = element("div", { className: "words" });
  return {
    node: element("div", { className: "panel" }, element("div", { className: "names" }, name), text),
    moveTo: (place) => (text.textContent = written(words[place])),
  };
}

function frameView({ shape: [height, width, channels], steps, data }, final) {
  const canvas = element("canvas", { width, height }), caption = element("p");
  const size = height * width * channels;
  let pixels, wanted = steps[0];

  function paint() {
    const place = placeOf(steps, wanted), image = new ImageData(width, height);
    for (let at = 0; at < image.data.length; at++) {
      image.data[at] = at % 4 === 3 ? 255 : pixels[place * size + (at >> 2) * channels + ((at % 4) % channels)];
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    const which = steps[place] === final ? "final state" : `state at step ${written(steps[place])}`;
    caption.textContent = `The ${which}. This page holds ${steps.length} of the episode's frames.`;
  }

  const packed = new Blob([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))]);
  new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer().then((buffer) => {
    pixels = new Uint8Array(buffer);
    for (let at = size; at < pixels.length; at++) pixels[at] += pixels[at - size];
    paint();
  });
  return {
    node: element("div", { className: "frame" }, canvas, caption),
    moveTo(_, step) {
      wanted = step;
      if (pixels) paint();
    },
  };
}

const root = document.getElementById("browser");
if (root) browser(root, JSON.parse(root.dataset.episodes));
