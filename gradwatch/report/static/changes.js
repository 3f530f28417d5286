// The changes to parameters and buffers, by the step that saw them: a round of pruning.

const ROUNDS_SHOWN = 200;

// `whose` says which rank or model a change is of, where there are several.
function showChanges(section, view, whose) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const code = (text) => element("code", "", text);
  const byStep = new Map(view.rounds.map((round) => [round.step, []]));
  view.shape_changes.forEach((change) => byStep.get(change.step)?.push(change));
  const wasOpen = new Map([...section.querySelectorAll("details")].map((each) => [each.dataset.step, each.open]));

  const table = (changes) => {
    const where = changes.some((change) => whose(change).length);
    return element("div", "scroll", element("table", "",
      element("thead", "", row("th", ["Name", "Before", "After", "Change", "Line", ...(where ? ["Where"] : [])])),
      element("tbody", "", ...changes.map((change) => row("td", [
        code(change.name), code(shape(change.old_shape)), code(shape(change.new_shape)),
        change.is_buffer ? `buffer ${change.change}` : change.change, change.location ?? "", ...(where ? [whose(change).join(" · ")] : []),
      ])))));
  };
  const rounds = view.rounds.slice(-ROUNDS_SHOWN).reverse().map((round, index) => {
    const changes = byStep.get(round.step);
    const kept = changes.length < round.changes && element("p", "quiet",
      `The first was to ${round.first}. Only the latest changes are kept one by one: ${changes.length ? whole(changes.length) : "none"} of these.`);
    const details = element("details", "card", element("summary", "", `Step ${whole(round.step)}: ${counted(round.changes, "change")}`),
      kept, changes.length > 0 && table(changes));
    details.dataset.step = round.step;
    details.open = wasOpen.get(details.dataset.step) ?? index === 0;
    return details;
  });
  const earlier = view.changes_total - view.rounds.slice(-ROUNDS_SHOWN).reduce((sum, round) => sum + round.changes, 0);
  section.hidden = !rounds.length;
  section.querySelector("h2").textContent = `${counted(view.changes_total ?? 0, "shape change")}${earlier > 0 ? "" : ` in ${counted(rounds.length, "round")}`}`;
  section.querySelector("div").replaceChildren(...rounds, ...(earlier > 0 ? [element("p", "quiet", `${counted(earlier, "change")} came earlier.`)] : []));
}
