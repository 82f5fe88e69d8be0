// Text reaches the page only as text nodes, so no reply can become markup.
(() => {
  const PAGE = 10;
  const NOT_APPLICABLE = -1;
  const $ = (id) => document.getElementById(id);
  const collections = JSON.parse($("collections").textContent);
  let collection, found, page, queue, position;

  function element(tag, className, ...children) {
    const node = Object.assign(document.createElement(tag), { className });
    node.append(...children);
    return node;
  }

  function offer(select, options) {
    const before = select.value;
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
    if (options.some(([value]) => value === before)) select.value = before;
  }

  const ruleNumber = () => ($("rule").value === "" ? null : Number($("rule").value));
  const isMarking = () => !$("mark").hidden;
  const percent = (share) => `${Number((100 * share).toFixed(1))}%`;
  const odds = (probability, rule) =>
    `${percent(probability)} likely${rule.threshold === 0.5 ? "" : `, true above ${percent(rule.threshold)}`}`;

  function turns(messages) {
    const role = (message) => (messages.length > 1 ? element("b", "", `${message.role}: `) : "");
    return element("div", "text", ...messages.map((each) => element("div", "", role(each), each.content)));
  }

  // Filters

  function tests() {
    const at = ruleNumber();
    const names = [...new Set(collection.items.flatMap((item) => item.sides.map((side) => side.name)))];
    const leads = (name, value) => (sides) => {
      const own = sides.find((side) => side.name === name);
      return own && sides.every((side) => side === own || (value(side) ?? NaN) < (value(own) ?? NaN));
    };
    const all = (verdict) => (sides) => sides.every((side) => side.verdicts[at] === verdict);
    if (at === null) {
      return [
        ["Any", () => true],
        ...names.map((name) => [`${name} scores highest`, leads(name, (side) => side.score)]),
        ["Tied", (sides) => sides.every((side) => side.score !== null && side.score === sides[0].score)],
        ["Missing", (sides) => sides.some((side) => side.verdicts.includes(null))],
      ];
    }
    const verdict = (side) => (side.verdicts[at] === NOT_APPLICABLE ? null : side.verdicts[at]);
    return [
      ["Any", () => true],
      ...names.map((name) => [`True only of ${name}`, leads(name, verdict)]),
      ["True of all", all(1)],
      ["True of none", all(0)],
      ["Missing", (sides) => sides.some((side) => side.verdicts[at] === null)],
    ];
  }

  function filter() {
    const offered = tests();
    offer($("verdict"), offered.map(([text]) => [text, text]));
    const [, passes] = offered[$("verdict").selectedIndex];
    const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    found = collection.items.filter((item) => {
      item.searched ??= [...item.prompt.map((each) => each.content), ...item.sides.map((each) => each.text)]
        .join("\n")
        .toLowerCase();
      return passes(item.sides) && words.every((word) => item.searched.includes(word));
    });
    page = 0;
    if (isMarking()) beginMarking();
    else showPage();
  }

  function openCollection() {
    collection = collections[$("collection").value];
    $("rule").value = "";
    offer($("rule"), [["", "All"], ...collection.rules.map((rule, at) => [`${at}`, rule.label])]);
    $("command").textContent = collection.command;
    $("command").hidden = !collection.rules.length;
    filter();
  }

  // Browsing

  function verdictLine(side, rule, at) {
    const verdict = side.verdicts[at];
    const isAsked = ruleNumber() === at;
    const isDull = verdict === NOT_APPLICABLE || (rule.fault && verdict === 0);
    if (!isAsked && (isDull || ruleNumber() !== null)) return "";
    const sign = { 1: rule.fault ? "!" : "✓", 0: "✗", [NOT_APPLICABLE]: "Does not apply:" }[verdict] ?? "?";
    const probability = side.probabilities[at];
    const label = marks.get(side, rule);
    const notes = [
      probability === null || rule.exact ? "" : odds(probability, rule),
      label === undefined ? "" : `marked ${label === verdict ? "right" : "wrong"}`,
    ];
    const tone = verdict !== 1 ? "soft" : rule.fault ? "flag" : "pass";
    return element("li", tone, `${sign} ${rule.label} `, element("small", "", notes.filter(Boolean).join(", ")));
  }

  function card(item) {
    const sides = item.sides.map((side) =>
      element(
        "div",
        "",
        element("b", "", side.name),
        side.score === null ? "" : element("small", "", ` score ${side.score.toFixed(2)}`),
        side.prompt ? turns(side.prompt) : "",
        element("div", "text reply", side.text),
        element("ul", "verdicts", ...collection.rules.map((rule, at) => verdictLine(side, rule, at))),
      ),
    );
    return element("div", "card", element("b", "", "Prompt"), turns(item.prompt), element("div", "sides", ...sides));
  }

  function showPage() {
    const start = page * PAGE;
    const shown = found.slice(start, start + PAGE);
    const [count, held, total] = [found.length, collection.items.length, collection.total].map((n) =>
      n.toLocaleString("en"),
    );
    const range = shown.length ? `, of which ${start + 1} to ${start + shown.length} are shown` : "";
    const rest = held === total ? "" : ` The run has ${total}.`;
    $("found").textContent = `${count} of ${held} match${range}.${rest}`;
    $("items").replaceChildren(...shown.map(card));
    $("previous").disabled = page === 0;
    $("next").disabled = start + PAGE >= found.length;
  }

  function turnPage(step) {
    page += step;
    showPage();
    $("found").scrollIntoView();
  }

  // Marking

  const logOdds = (p) => Math.log(Math.max(p, 1e-6) / Math.max(1 - p, 1e-6));

  function beginMarking() {
    const counts = new Map();
    const listed = new Set();
    queue = [];
    for (const item of found) {
      for (const side of item.sides.filter((side) => side.text.trim() && !listed.has(side.key))) {
        listed.add(side.key);
        collection.rules.forEach((rule, at) => {
          const [verdict, probability] = [side.verdicts[at], side.probabilities[at]];
          const isWanted = !rule.exact && (ruleNumber() ?? at) === at && [0, 1].includes(verdict);
          if (!isWanted || marks.get(side, rule) !== undefined) return;
          const sureness = Math.round(100 * Math.abs(logOdds(probability ?? verdict) - logOdds(rule.threshold)));
          // Among equally sure verdicts, each rule's true and false ones take turns.
          const kind = `${at} ${verdict}`;
          counts.set(kind, (counts.get(kind) ?? 0) + 1);
          const isWord = [null, 0, 1].includes(probability);
          queue.push({ item, side, rule, verdict, probability, sureness: isWord ? 1e4 : sureness, turn: counts.get(kind) });
        });
      }
    }
    queue.sort((a, b) => a.sureness - b.sureness || a.turn - b.turn);
    position = 0;
    showCase();
  }

  function showCase() {
    const current = queue[position];
    if (current) {
      const { item, side, rule, verdict, probability } = current;
      const said = element("b", "", verdict ? "true" : "false");
      $("case").replaceChildren(
        element("div", "claim", rule.text),
        element("div", "claim", "The judge says ", said, " ", element("small", "", probability === null ? "" : odds(probability, rule))),
        element("b", "", "Prompt"),
        turns(side.prompt ?? item.prompt),
        element("b", "", "Reply"),
        element("div", "text", side.text),
      );
    } else {
      $("case").replaceChildren("No unmarked verdict of a judge's matches these filters.");
    }
    for (const id of ["right", "wrong", "skip"]) $(id).disabled = !current;
    $("undo").disabled = position === 0;
    const rows = marks.rows(collections, collection.rules);
    $("marked").textContent = marks.progress(rows, collection.rules);
    $("download").disabled = !rows.length;
  }

  function mark(labelFor) {
    const { side, rule, verdict } = queue[position++];
    marks.set(side, rule, labelFor(verdict));
    showCase();
  }

  function undo() {
    const { side, rule } = queue[--position];
    marks.set(side, rule, undefined);
    showCase();
  }

  function download() {
    const lines = marks.rows(collections, collection.rules).map((row) => `${JSON.stringify(row)}\n`);
    const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
    Object.assign(document.createElement("a"), { href, download: "labels.jsonl" }).click();
  }

  function showTab(name) {
    for (const each of ["browse", "mark"]) {
      $(each).hidden = each !== name;
      $(`${each}-tab`).setAttribute("aria-pressed", each === name);
    }
    filter();
  }

  const clicks = {
    "browse-tab": () => showTab("browse"),
    "mark-tab": () => showTab("mark"),
    previous: () => turnPage(-1),
    next: () => turnPage(1),
    right: () => mark((verdict) => verdict),
    wrong: () => mark((verdict) => 1 - verdict),
    skip: () => mark(() => undefined),
    undo,
    download,
  };
  for (const [id, action] of Object.entries(clicks)) $(id).addEventListener("click", action);
  $("collection").addEventListener("change", openCollection);
  for (const id of ["rule", "verdict", "search"]) $(id).addEventListener("input", filter);
  document.addEventListener("keydown", (event) => {
    const id = { r: "right", w: "wrong", s: "skip", u: "undo" }[event.key.toLowerCase()];
    const isOther = event.ctrlKey || event.metaKey || event.altKey || event.repeat;
    if (!id || isOther || !isMarking() || event.target === $("search")) return;
    event.preventDefault(); // Or a focused list would jump to that letter.
    $(id).click();
  });

  offer($("collection"), collections.map((each, at) => [`${at}`, each.title]));
  openCollection();
})();
