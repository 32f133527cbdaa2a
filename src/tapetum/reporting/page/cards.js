// One group: a row with its completions. `look` holds the search text, and `verdict(completion)`.

function marked(text, search) {
  if (!search) return [text];
  // Splitting at a captured pattern puts the matches at the odd places.
  return text.split(search).map((piece, index) => index % 2 ? make("mark", {}, piece) : piece);
}

const textsOfCompletion = ({text, error, turns}) => [text, error, ...(turns ?? []).map(turn => turn.text)].filter(Boolean);
const block = (text, look) => make("pre", {}, ...marked(text, look.search));

function drawBoxes(boxes, kind) {
  return (boxes ?? []).map(([x1, y1, x2, y2]) =>
    make("rect", {class: kind, x: Math.min(x1, x2), y: Math.min(y1, y2), width: Math.abs(x2 - x1), height: Math.abs(y2 - y1)}));
}

function picture(name, alt, truth, given) {
  if (!data(name)) return "";
  const image = make("img", {src: `data:image/jpeg;base64,${data(name)}`, alt});
  const boxes = [...drawBoxes(truth, "truth"), ...drawBoxes(given, "given")];
  const button = make("button", {class: "picture", title: "Enlarge"}, image,
    boxes.length ? make("svg", {viewBox: "0 0 1 1", preserveAspectRatio: "none"}, ...boxes) : "");
  button.onclick = () => {
    const large = button.cloneNode(true);
    large.title = "Close";
    large.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    byId("enlarged").replaceChildren(large);
    byId("enlarged").showModal();
  };
  return button;
}

function turnBlock(turn, look) {
  const facts = ["reward", "advantage", "branch"].filter(key => Number.isFinite(turn[key])).map(key => `${key} ${short(turn[key])}`);
  return make("div", {class: `turn ${turn.role === "assistant" ? "said" : "seen"}`},
    make("div", {class: "soft"}, [turn.role, ...facts].join(", ")),
    ...turn.images.map(name => picture(name, "an observation")),
    block(turn.text, look));
}

function completionBlock(completion, copies, group, look) {
  const verdict = look.verdict(completion);
  const scores = Object.entries(completion.scores ?? {});
  const stepped = (completion.turns ?? []).filter(turn => Number.isFinite(turn.reward));
  const facts = [
    stepped.length > 1 && `${stepped.filter(turn => turn.reward > 0).length} of ${stepped.length} turns rewarded`,
    completion.greedy && "greedy",
    copies > 1 && `${copies} times`,
    ...(scores.length > 1 ? scores.map(([name, value]) => `${name} ${value === null ? "none" : short(value)}`) : []),
    verdict !== "" && Number.isFinite(completion.advantage) && `advantage ${short(completion.advantage)}`,
    counted(completion.tokens, "token"),
    completion.truncated && "truncated",
    completion.error,
  ];
  const reward = verdict === "right" || verdict === "wrong" ? short(completion.reward) : "";
  const share = reward && look.best ? completion.reward / look.best : 0;
  const label = share > 0 ? `${Math.floor(100 * share)}% of the best, ${short(look.best)}` : completion.preference ?? verdict;
  return make("div", {class: "completion"},
    make("div", {class: share > 0 && verdict === "wrong" ? "partly" : verdict}, make("b", {}, reward), make("div", {}, label)),
    make("div", {},
      ...(completion.turns ? completion.turns.map(turn => turnBlock(turn, look)) : [block(completion.text, look)]),
      completion.boxes?.length ? picture(group.images[0], "this completion's boxes", group.boxes, completion.boxes) : "",
      make("div", {class: "soft"}, facts.filter(Boolean).join(" · "))));
}

// Equal completions are shown once. Those that hold the search text come first, then the greedy one, then the best.
function ranked(completions, search) {
  const equal = Map.groupBy(completions, completion => JSON.stringify(completion));
  const rank = ([completion]) => completion.greedy ? Number.MAX_VALUE : completion.reward ?? -Number.MAX_VALUE;
  const found = ([completion]) => Boolean(search) && textsOfCompletion(completion).some(text => search.test(text));
  return [...equal.values()].sort((a, b) => found(b) - found(a) || Math.sign(rank(b) - rank(a)));
}

function card(group, look) {
  const verdicts = group.completions.map(look.verdict);
  const tally = verdicts.includes("") ? "" : `, ${verdicts.filter(verdict => verdict === "right").length} of ${verdicts.length} ${look.best && look.pass === look.best ? "as good as the best" : "right"}`;
  const follow = {row: group.row, set: group.set ?? "", every: 1, show: "", search: ""};
  const boxed = group.completions.some(completion => completion.boxes?.length) || group.boxes?.length;
  return make("article", {},
    make("div", {},
      make("div", {class: "soft"}, `${runs.length > 1 ? `${look.run.name}: ` : ""}step ${group.step}, `,
        link(follow, "Follow this row across steps", `${group.set ?? ""} row ${group.row}`.trim()), tally),
      ...group.images.map((name, index) => picture(name, `image of row ${group.row}`, index ? [] : group.boxes)),
      block(group.prompt, look),
      group.answer === null ? "" : make("p", {}, make("span", {class: "soft"}, "answer "), ...marked(group.answer, look.search)),
      boxed ? make("p", {class: "soft"}, "The answer's boxes are dashed, and a completion's solid.") : ""),
    make("div", {}, ...ranked(group.completions, look.search).map(equal => completionBlock(equal[0], equal.length, group, look))));
}
