// A mark is stored as a label: whether a rule's wording is true of a reply. So it outlives a new
// report, and a new judge.
const marks = (() => {
  const PREFIX = "autorule-label-v1:";
  const FEWEST_REPLIES = 10; // As `judge check` asks.
  const labels = new Map();
  let isSaved = true;

  function storing(action) {
    try {
      action(localStorage);
    } catch {
      isSaved = false;
    }
  }

  storing((store) => {
    for (const key of Object.keys(store)) {
      if (key.startsWith(PREFIX)) labels.set(key, Number(store.getItem(key)));
    }
  });

  const keyOf = (side, rule) => `${PREFIX}${side.key}:${rule.key}`;
  const get = (side, rule) => labels.get(keyOf(side, rule));

  function set(side, rule, label) {
    const key = keyOf(side, rule);
    if (label === undefined) labels.delete(key);
    else labels.set(key, label);
    storing((store) => (label === undefined ? store.removeItem(key) : store.setItem(key, label)));
  }

  // The rows of a labels file for these rules, from every collection on the page.
  function rows(collections, rules) {
    const found = new Map();
    for (const item of collections.flatMap((each) => each.items)) {
      for (const side of item.sides) {
        const marked = rules.filter((rule) => get(side, rule) !== undefined);
        if (!marked.length) continue;
        const labels = Object.fromEntries(marked.map((rule) => [rule.id, get(side, rule)]));
        found.set(side.key, { prompt: side.prompt ?? item.prompt, response: side.text, labels });
      }
    }
    return [...found.values()];
  }

  function progress(rows, rules) {
    const has = (rule, label) => rows.some((row) => row.labels[rule.id] === label);
    const ready = rules.filter((rule) => has(rule, 0) && has(rule, 1)).length;
    const count = rows.reduce((sum, row) => sum + Object.keys(row.labels).length, 0);
    const enough = rows.length >= FEWEST_REPLIES && ready;
    return [
      `${count} marked, on ${rows.length} ${rows.length === 1 ? "reply" : "replies"}.`,
      enough
        ? `That is enough to check ${ready} of ${rules.length} rules, and more is better.`
        : `A check needs ${FEWEST_REPLIES} replies, and a rule that is true of one and false of another.`,
      isSaved ? "" : "This browser does not keep marks, so download them before you leave.",
    ].join(" ");
  }

  return { get, set, rows, progress };
})();
