// Fills the page from the embedded data and, on the live page, keeps it fresh.

const REFRESH_MS = 3000;
const byId = (id) => document.getElementById(id);
const charts = new Charts(byId("charts"));
const profileView = new ProfileView(byId("profile"));
const shown = new Map();
let view = JSON.parse(byId("data").textContent);

// Redrawing what has not changed would drop the reader's selection and close an open menu.
function whenChanged(key, data, draw) {
  const text = JSON.stringify(data);
  if (shown.get(key) !== text) draw();
  shown.set(key, text);
}

const severalRanks = () => view.watches.some((watch) => watch.world_size > 1 || watch.rank > 0);
const severalModels = () => new Set(view.watches.map((watch) => watch.model)).size > 1;
const whose = (item) => [severalModels() && item.model, severalRanks() && rankList(item.ranks)].filter(Boolean);

function findingCard(finding) {
  const open = finding.resolved_step == null;
  const when = open ? `since step ${whole(finding.step)}` : `steps ${whole(finding.step)} to ${whole(finding.resolved_step)}`;
  const site = finding.location && element("div", "site",
    element("div", "quiet", finding.location, finding.function && ` in ${finding.function}`),
    finding.source && element("pre", "", element("span", "", finding.location.split(":").pop()), finding.source));
  return element("article", `card finding ${open ? finding.severity : "resolved"}`,
    element("div", "labels",
      element("span", "pill", finding.severity),
      element("code", "", finding.kind),
      element("span", "quiet", [...whose(finding), when].join(" · "))),
    element("p", "message", ...prose(finding.message)),
    site,
    ...finding.notes.map((note) => element("p", "note", ...prose(note))),
    element("p", "fix", element("b", "", "Fix"), ...prose(finding.fix)));
}

function showFindings() {
  const open = view.findings.filter((finding) => finding.resolved_step == null);
  const resolved = view.findings.filter((finding) => finding.resolved_step != null);
  byId("findings").replaceChildren(...open.map(findingCard));
  if (!open.length && view.watches.length && !["failed", "unwatched"].includes(view.verdict)) {
    byId("findings").append(element("div", "card healthy", "No finding is open in what gradwatch could see."));
  }
  byId("resolved").hidden = !resolved.length;
  byId("resolved").firstChild.textContent = `${whole(resolved.length)} resolved`;
  byId("resolved").lastChild.replaceChildren(...resolved.map(findingCard));
}

function showChanges() {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const code = (text) => element("code", "", text);
  const section = byId("changes");
  const where = severalRanks() || severalModels();
  section.hidden = !view.shape_changes.length;
  section.querySelector("thead").replaceChildren(row("th", ["Step", "Name", "Before", "After", "Change", ...(where ? ["Where"] : [])]));
  const newestFirst = [...view.shape_changes].sort((a, b) => b.step - a.step).slice(0, 2000);
  section.querySelector("tbody").replaceChildren(...newestFirst.map((change) => row("td", [
    whole(change.step), code(change.name), code(shape(change.old_shape)), code(shape(change.new_shape)),
    change.is_buffer ? `buffer ${change.change}` : change.change, ...(where ? [whose(change).join(" · ")] : []),
  ])));
}

function showChoice() {
  const choice = byId("watch");
  const labels = view.watches.map((watch) => (severalRanks() ? `rank ${watch.rank} · ${watch.model}` : watch.model));
  whenChanged("choice", labels, () => {
    // Start on the watch with the most urgent finding.
    const [urgent] = view.findings;
    const first = view.watches.findIndex((watch) => watch.model === urgent?.model && urgent.ranks.includes(watch.rank));
    choice.replaceChildren(...labels.map((label) => element("option", "", label)));
    choice.selectedIndex = Math.max(0, first);
    choice.hidden = labels.length < 2;
  });
}

function showWatch() {
  const watch = view.watches[byId("watch").selectedIndex];
  whenChanged("profile", watch?.profile, () => profileView.show(watch?.profile));
  // `gradwatch profile` keeps no history.
  byId("history").hidden = !watch || Boolean(watch.profile && !watch.columns.step);
  if (byId("history").hidden) return;
  const last = watch.last_step ?? {};
  const tiles = [
    ["Steps", watch.steps, whole],
    ["Mean step time", watch.steps ? watch.step_seconds_total / watch.steps : null, duration],
    ["Retained graphs", watch.retained_graphs, whole],
    ["Parameters", watch.parameters, whole],
    ...(last.devices ?? []).map((device) => [`Allocated, ${device.device}`, device.allocated_bytes, bytes]),
    ["Host memory", last.host?.used_bytes, bytes],
    ["Shape changes", watch.shape_changes_total, whole],
    ...watch.forecasts
      .filter((each) => each.seconds_left != null && watch.state !== "finished")
      .map((each) => [`Until ${each.device === "cpu" ? "RAM" : each.device} is full`, each.seconds_left, duration]),
  ];
  byId("tiles").replaceChildren(...tiles.map(([label, value, format]) =>
    element("div", "card", element("dt", "quiet", label), element("dd", "", value == null ? "unknown" : format(value)))));
  const key = new Map(watch.marks.map(([, tone, label]) => [`${tone} ${label}`, element("span", tone, element("i", "", tone === "change" ? "▲" : "▼"), label)]));
  byId("key").replaceChildren(...key.values());
  charts.show(watch);
  const started = new Date(watch.started * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
  byId("footer").textContent = `${watch.model}, started ${started}${watch.host ? ` on ${watch.host}` : ""}. ` +
    `Watching cost ${duration(watch.overhead_seconds)} in all. Drag across a chart to zoom; double-click to see the whole run.`;
}

function showState(tone, label) {
  byId("state").className = `pill ${tone}`;
  byId("state").textContent = label;
}

function show() {
  const verdict = view.headline ?? "no model is being watched";
  document.title = `${verdict} · gradwatch`;
  byId("run").textContent = view.run ?? "";
  byId("verdict").textContent = verdict[0].toUpperCase() + verdict.slice(1);
  byId("caveats").replaceChildren(...(view.caveats ?? []).map((caveat) => element("li", "", caveat)));
  const states = view.watches.map((watch) => watch.state);
  if (states.includes("failed")) showState("failed", "failed");
  else if (!states.includes("running")) showState("finished", "finished");
  else showState(...(view.live ? ["running", "live"] : ["lost", "still running or killed"]));
  whenChanged("findings", [view.findings, view.watches.length, view.verdict], showFindings);
  whenChanged("changes", [view.shape_changes, view.watches.length], showChanges);
  showChoice();
  showWatch();
}

async function refresh() {
  // A hidden tab costs the training process nothing.
  if (!document.hidden) {
    const fresh = await fetch("view.json", { cache: "no-store", signal: AbortSignal.timeout(20000) })
      .then((response) => (response.ok ? response.json() : null))
      .catch(() => null);
    if (fresh) {
      view = fresh;
      show();
    } else {
      showState("lost", "ended or unreachable");
    }
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("watch").addEventListener("change", showWatch);
show();
if (view.live) setTimeout(refresh, REFRESH_MS);
