// Text reaches the page only as text nodes, so no reply can become markup.
(() => {
  const PAGE = 10;
  const NOT_APPLICABLE = -1;
  const DISAGREES = "Disagrees with the label";
  const $ = (id) => document.getElementById(id);
  const collections = JSON.parse($("collections").textContent);
  let collection, found, page, queue, position, words;
  const done = []; // For Undo, which outlives a change of filter.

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

  // Of one length with the text, so that a match in it is a match there.
  const folded = (text) =>
    text
      .replace(/[‘’ʼ]/g, "'")
      .replace(/[“”]/g, '"')
      .replace(/[‐-—]/g, "-")
      .replace(/İ/g, "i")
      .toLowerCase();

  function highlighted(text) {
    if (!words.length) return [text];
    const pattern = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
    const parts = [];
    let at = 0;
    for (const match of folded(text).matchAll(new RegExp(pattern, "g"))) {
      const end = match.index + match[0].length;
      parts.push(text.slice(at, match.index), element("mark", "", text.slice(match.index, end)));
      at = end;
      if (parts.length > 2000) break;
    }
    return [...parts, text.slice(at)];
  }

  function turns(messages) {
    const role = (message) => (messages.length > 1 ? element("b", "", `${message.role}: `) : "");
    return element("div", "text", ...messages.map((each) => element("div", "", role(each), ...highlighted(each.content))));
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
      ...(collection.pairs ? [[DISAGREES, leads(collection.rules[at].fault ? "chosen" : "rejected", verdict)]] : []),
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
    words = folded($("search").value).split(/\s+/).filter(Boolean);
    found = collection.items.filter((item) => {
      item.searched ??= folded(
        [...item.prompt.map((each) => each.content), ...item.sides.map((each) => each.text)].join("\n"),
      );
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
        element("div", "text reply", ...highlighted(side.text)),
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
    const order = $("order").value;
    const counts = new Map();
    const listed = new Set();
    queue = [];
    for (const item of found) {
      for (const side of item.sides.filter((side) => side.text.trim() && !listed.has(side.key))) {
        listed.add(side.key);
        collection.rules.forEach((rule, at) => {
          const [verdict, probability] = [side.verdicts[at], side.probabilities[at]];
          const isWanted = !rule.exact && (ruleNumber() ?? at) === at && [0, 1].includes(verdict);
          if (!isWanted || (marks.get(side, rule) !== undefined) !== (order === "marked")) return;
          const sureness = Math.round(100 * Math.abs(logOdds(probability ?? verdict) - logOdds(rule.threshold)));
          // Among equally sure verdicts, each rule's true and false ones take turns.
          const kind = `${at} ${verdict}`;
          counts.set(kind, (counts.get(kind) ?? 0) + 1);
          const isWord = [null, 0, 1].includes(probability);
          queue.push({ item, side, rule, verdict, probability, sureness: isWord ? 1e4 : sureness, turn: counts.get(kind) });
        });
      }
    }
    // The keys are hashes, so this order is random, and the same at each visit.
    const draw = ({ side, rule }) => parseInt(side.key.slice(0, 7), 16) ^ parseInt(rule.key.slice(0, 7), 16);
    queue.sort(order === "hardest" ? (a, b) => a.sureness - b.sureness || a.turn - b.turn : (a, b) => draw(a) - draw(b));
    position = 0;
    showCase();
  }

  function showCase() {
    const current = queue[position];
    if (current) {
      const { item, side, rule, verdict, probability } = current;
      const said = element("b", "", verdict ? "true" : "false");
      const label = marks.get(side, rule);
      $("case").replaceChildren(
        label === undefined ? "" : element("div", "soft", `You marked this ${label === verdict ? "right" : "wrong"}.`),
        element("div", "claim", rule.text),
        element("div", "claim", "The judge says ", said, " ", element("small", "", probability === null ? "" : odds(probability, rule))),
        element("b", "", "Prompt"),
        turns(side.prompt ?? item.prompt),
        element("b", "", "Reply"),
        element("div", "text", side.text),
      );
    } else {
      $("case").replaceChildren("No more verdicts of a judge's match these filters.");
    }
    for (const id of ["right", "wrong", "skip"]) $(id).disabled = !current;
    $("undo").disabled = !done.length;
    const rows = marks.rows(collections, collection.rules);
    $("marked").textContent = marks.progress(rows, collection.rules);
    $("download").disabled = !rows.length;
  }

  // With no `labelFor`, it is skipped, and any mark that it has stays.
  function mark(labelFor) {
    const current = queue[position++];
    const { side, rule, verdict } = current;
    const before = marks.get(side, rule);
    done.push({ current, before, isSkipped: !labelFor });
    if (labelFor) marks.set(side, rule, labelFor(verdict), before === undefined ? $("order").value === "hardest" : undefined);
    showCase();
  }

  function undo() {
    const { current, before, isSkipped } = done.pop();
    if (!isSkipped) marks.set(current.side, current.rule, before);
    if (queue[position - 1] === current) position -= 1;
    else queue.splice(position, 0, current);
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
    if (name === "mark") $("case").scrollIntoView({ block: "nearest" });
  }

  function showDisagreements({ run, rule }) {
    $("collection").value = collections.findIndex((each) => each.pairs && each.run === Number(run));
    $("search").value = "";
    openCollection();
    $("rule").value = collection.rules.findIndex((each) => each.id === rule);
    filter();
    $("verdict").value = DISAGREES;
    showTab("browse");
    $("explore").scrollIntoView();
  }

  const clicks = {
    "browse-tab": () => showTab("browse"),
    "mark-tab": () => showTab("mark"),
    previous: () => turnPage(-1),
    next: () => turnPage(1),
    right: () => mark((verdict) => verdict),
    wrong: () => mark((verdict) => 1 - verdict),
    skip: () => mark(),
    undo,
    download,
  };
  for (const [id, action] of Object.entries(clicks)) $(id).addEventListener("click", action);
  $("collection").addEventListener("change", openCollection);
  for (const id of ["rule", "verdict", "search", "order"]) $(id).addEventListener("input", filter);
  document.addEventListener("keydown", (event) => {
    const id = { r: "right", w: "wrong", s: "skip", u: "undo" }[event.key.toLowerCase()];
    const isOther = event.ctrlKey || event.metaKey || event.altKey || event.repeat;
    const { top, bottom } = $("case").getBoundingClientRect();
    const isSeen = isMarking() && top < innerHeight - 40 && bottom > 40;
    if (!id || isOther || !isSeen || event.target.matches("input, select")) return;
    $(id).click();
  });

  for (const button of document.querySelectorAll("button.against")) {
    button.addEventListener("click", () => showDisagreements(button.dataset));
  }
  for (const form of document.forms) form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("storage", () => {
    marks.load(); // Another tab has marked something.
    if (isMarking()) showCase();
  });
  addEventListener("pageshow", () => setTimeout(filter)); // After Back, a browser may refill the filters.

  offer($("collection"), collections.map((each, at) => [`${at}`, each.title]));
  openCollection();
})();
