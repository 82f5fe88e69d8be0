// A mark is stored as a label: whether a rule's wording is true of a reply. So it outlives a new
// report, and a new judge.
const marks = (() => {
  const PREFIX = "autorule-label-v1:";
  const HARDEST = "autorule-hardest-v1:"; // Beside a label that was asked for being uncertain.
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

  function load() {
    storing((store) => {
      const keys = Object.keys(store).filter((key) => key.startsWith(PREFIX) || key.startsWith(HARDEST));
      if (isSaved) labels.clear();
      for (const key of keys) labels.set(key, Number(store.getItem(key)));
    });
  }
  load();

  const keyOf = (side, rule, prefix = PREFIX) => `${prefix}${side.key}:${rule.key}`;
  const get = (side, rule) => labels.get(keyOf(side, rule));
  // A label with no such note was made when every order was by uncertainty.
  const isHardest = (side, rule) => labels.get(keyOf(side, rule, HARDEST)) !== 0;

  function put(key, value) {
    if (value === undefined) labels.delete(key);
    else labels.set(key, value);
    storing((store) => (value === undefined ? store.removeItem(key) : store.setItem(key, value)));
  }

  function set(side, rule, label, hardest = isHardest(side, rule)) {
    put(keyOf(side, rule), label);
    put(keyOf(side, rule, HARDEST), label === undefined ? undefined : Number(hardest));
  }

  // The rows of a labels file for these rules, from every collection on the page.
  function rows(collections, rules) {
    const found = new Map();
    for (const item of collections.flatMap((each) => each.items)) {
      for (const side of item.sides) {
        const marked = rules.filter((rule) => get(side, rule) !== undefined);
        if (!marked.length) continue;
        const labels = Object.fromEntries(marked.map((rule) => [rule.id, get(side, rule)]));
        const picked = marked.some((rule) => isHardest(side, rule)) ? "least certain" : "at random";
        found.set(side.key, { prompt: side.prompt ?? item.prompt, response: side.text, labels, picked });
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

  return { load, get, set, rows, progress };
})();
