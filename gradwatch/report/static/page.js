// Fills the page from the embedded data and, on the live page, keeps it fresh.

const TONES = {
  "failed": "critical", "killed or unreachable": "critical", "stalled": "warning", "not watched": "warning",
  "partial": "warning", "watch ended": "info", "profiled": "info", "running": "good", "finished clean": "good",
};
const CHECK_TONES = { held: "good", broken: "critical", unchecked: "resolved" };
const byId = (id) => document.getElementById(id);
const charts = new Charts(byId("charts"), byId("zoom"));
const profileView = new ProfileView(byId("profile"));
const shown = new Map();
let view = JSON.parse(byId("data").textContent);
// A later job on the same port; and the job that answered last, if any did.
let successor = null;
let answering = view.job;

// Redrawing what has not changed would drop the reader's selection and close an open menu.
function whenChanged(key, data, draw) {
  const text = JSON.stringify(data) ?? "";
  if (shown.get(key) !== text) draw();
  shown.set(key, text);
}

const severalRanks = () => view.watches.some((watch) => watch.world_size > 1 || watch.rank > 0);
const severalModels = () => new Set(view.watches.map((watch) => watch.model)).size > 1;
const titleOf = (model) => view.watches.find((watch) => watch.model === model)?.title ?? model;
const whose = (item) => [severalModels() && titleOf(item.model), severalRanks() && rankList(item.ranks)].filter(Boolean);
const hasGone = (job) => job.live && job.job !== answering;

const siteOf = (item) => item.location && element("div", "site",
  element("div", "quiet", item.location, item.function && ` in ${item.function}`),
  item.source && element("pre", "", element("span", "", item.location.split(":").pop()), item.source));

function standingOf(job) {
  if (!job.standing) return { word: "not watched", detail: "no model is being watched" };
  if (!hasGone(job) || job.standing.word === "failed" || !job.watches.some((watch) => watch.state === "running")) return job.standing;
  return { word: "killed or unreachable", detail: `it stopped answering, and did not say how it ended. What follows is from ${moment(job.time)} (${job.standing.word}: ${job.standing.detail})` };
}

function showVerdict() {
  const { word, detail } = standingOf(view);
  const open = view.findings.filter((finding) => finding.resolved_step == null && finding.severity !== "info");
  const tone = open.some((finding) => finding.severity === "critical") ? "critical" : TONES[word] ?? "warning";
  const heading = word === "findings" ? view.headline : word === "stalled" && open.length ? `stalled, with ${view.headline}` : word;
  const error = view.watches.map((watch) => watch.error).find((each) => each && detail.includes(each.message) && detail.includes(each.kind));
  const logs = [...new Set(view.watches.map((watch) => watch.log_dir).filter(Boolean))];
  const log = logs.length ? `Its log is in \`${logs.join("`, `")}\`, which \`gradwatch report\` opens.` : "It kept no log: without `log_dir`, a run has one only from its first warning on.";
  const isStale = !view.live && view.watches.some((watch) => watch.state === "running");
  const notes = [
    hasGone(view) && view.watches.length > 0 && (["killed or unreachable", "watch ended"].includes(word) ? log : `The job has gone. ${log}`),
    isStale && `That is how it stood when this report was made, on ${moment(view.time)}.`,
  ].filter(Boolean);
  document.title = `${heading} · ${view.run ?? "gradwatch"}`;
  byId("state").className = `pill ${tone}`;
  byId("state").textContent = word;
  byId("standing").className = `card ${tone}`;
  byId("verdict").textContent = capital(heading);
  whenChanged("detail", [detail, notes], () => byId("detail").replaceChildren(...[
    element("p", "", capital(detail)), error && siteOf(error), ...notes.map((note) => element("p", "quiet", ...prose(note))),
  ].filter(Boolean)));
  showChecks();
  byId("inside").hidden = !view.live || hasGone(view) || !view.watches.some((watch) => watch.state === "running");
  byId("successor").hidden = !successor;
  if (successor) byId("successor").firstChild.textContent = `Another job has used this port: ${successor.run}, ${standingOf(successor).word}.`;
}

// A leak is measured only as it doubles, so its message can be behind the count.
function retainedNow(finding) {
  const own = view.watches.filter((watch) => watch.model === finding.model && finding.ranks.includes(watch.rank));
  return own.map((watch) => `by step ${whole(watch.steps)}, ${counted(watch.retained_graphs ?? 0, "graph")} in all`)[0] ?? "";
}

function findingCard(finding) {
  const open = finding.resolved_step == null;
  const when = open ? `since step ${whole(finding.step)}` : `steps ${whole(finding.step)} to ${whole(finding.resolved_step)}`;
  return element("article", `card finding ${open ? finding.severity : "resolved"}`,
    element("div", "labels",
      element("span", "pill", finding.withdrawn ? "withdrawn" : finding.severity),
      element("code", "", finding.kind),
      element("span", "quiet", [...whose(finding), when, finding.test].filter(Boolean).join(" · "))),
    element("p", "message", ...prose(finding.message)),
    siteOf(finding),
    ...finding.notes.map((note) => element("p", "note", ...prose(note))),
    open && finding.kind === "graph_leak" && Object.assign(element("p", "note now"), { words: () => retainedNow(finding) }),
    element("p", "fix", element("b", "", "Fix"), ...prose(finding.fix)),
    finding.graph && Object.assign(element("details", "picture", element("summary", "", "Its graph"), drawn(finding.graph)), { open }));
}

function showFindings() {
  const open = view.findings.filter((finding) => finding.resolved_step == null);
  const resolved = view.findings.filter((finding) => finding.resolved_step != null);
  byId("findings").replaceChildren(...open.map(findingCard));
  byId("resolved").hidden = !resolved.length;
  const withdrawn = resolved.filter((finding) => finding.withdrawn).length;
  byId("resolved").firstChild.textContent = [[resolved.length - withdrawn, "resolved"], [withdrawn, "withdrawn"]]
    .filter(([amount]) => amount).map(([amount, how]) => `${whole(amount)} ${how}`).join(", ");
  byId("resolved").lastChild.replaceChildren(...resolved.map(findingCard));
}

function showChecks() {
  const checks = { ...view.checks };
  if (hasGone(view) && checks.exit?.state === "unchecked") {
    checks.exit = { state: "unchecked", detail: "the job has gone, and its end was not wholly seen" };
  }
  // `gradwatch profile` keeps no history, and takes too few steps for any check.
  const isProfile = view.watches.every((watch) => watch.profile && !watch.columns.step);
  byId("checks").hidden = isProfile;
  whenChanged("checks", checks, () => byId("checks").lastElementChild.replaceChildren(
    ...Object.entries(checks).map(([name, { state, detail }]) => element("div", CHECK_TONES[state],
      element("dt", "", element("code", "", name), element("span", "pill", state)),
      element("dd", "", ...prose(detail))))));
}

function showOutliers() {
  const outliers = Object.entries(view.outliers ?? {});
  byId("outliers").hidden = !outliers.length;
  byId("outliers").lastElementChild.replaceChildren(...outliers.map(([name, { rank, why }]) => element("div", rank == null ? "resolved" : "warning",
    element("dt", "", capital(name), rank != null && element("span", "pill", `rank ${rank}`)),
    element("dd", "", why))));
}

// Each watch is a choice and, where its models take turns, so is each of those.
const choices = () => view.watches.flatMap((watch) => [...watch.by_model.map((part) => ({ watch, part })), { watch, part: null }]);
const keyOf = ({ watch, part }) => JSON.stringify([watch.rank, watch.model, watch.started, part?.name]);

function showChoice() {
  const choice = byId("watch");
  const all = choices();
  const someRun = view.watches.some((watch) => watch.state === "running");
  const labels = all.map(({ watch, part }) => [
    severalRanks() && `rank ${watch.rank}`, part?.name ?? watch.title, part ? counted(part.updates, "update") : counted(watch.steps, "step"),
    watch.state === "failed" ? "failed" : someRun && watch.state === "finished" && "ended",
  ].filter(Boolean).join(" · "));
  whenChanged("choice", all.map(keyOf), () => {
    // Stay with the reader's choice, or start on the watch with the most urgent finding, or else on the slowest rank.
    const [urgent] = view.findings;
    const chosen = all.findIndex((each) => keyOf(each) === (history.state?.choice ?? choice.value));
    const first = all.findIndex(({ watch }) => watch.model === urgent?.model && urgent.ranks.includes(watch.rank));
    choice.replaceChildren(...all.map((each) => new Option("", keyOf(each))));
    const slowest = all.findIndex(({ watch }) => watch.rank === view.outliers?.slowest?.rank);
    choice.selectedIndex = [chosen, first, slowest, 0].find((index) => index >= 0);
    choice.parentNode.hidden = labels.length < 2;
  });
  labels.forEach((label, index) => { choice.options[index].text = label; });
}

function tilesOf(watch, part) {
  const last = watch.last_step ?? {};
  const age = last.sampled_step < watch.steps &&
    `at step ${whole(last.sampled_step)}, ${duration(Math.max(0, (view.live ? view.time : last.time) - last.sampled_time))} ${view.live ? "ago" : "before the last"}`;
  const [slowest, seconds] = slowestStep((part ?? watch).columns);
  const stall = slowest && `slowest ${duration(seconds)}, step ${whole(slowest)}`;
  const progress = part ? [["Updates", part.updates, whole, `of ${part.name}`], ["Median step time", part.seconds, duration, stall]] : [
    ["Steps", watch.steps, whole, watch.models.length === 1 && `of ${watch.title}`],
    ...(watch.models.length > 1 ? watch.models : []).map((model) => [`Updates of ${model.name}`, model.updates, whole, model.kind]),
    ["Mean step time", watch.steps ? watch.step_seconds_total / watch.steps : null, duration, stall],
  ];
  return [
    ...progress,
    ["Retained graphs", watch.retained_graphs, whole],
    ["Parameters", (part ?? watch).parameters, whole],
    ...(last.devices ?? []).map((device) => [`Allocated, ${device.device}`, device.allocated_bytes, bytes]),
    ["Host memory", last.host?.used_bytes, bytes, age],
    ...(watch.peak ? [[`Peak, ${watch.peak.device === "cpu" ? "host" : watch.peak.device}`, watch.peak.bytes, bytes, watch.peak.words]] : []),
    ["Parameters reshaped", watch.shape_changes_total, whole],
    ...watch.forecasts
      .filter((each) => each.seconds_left != null && watch.state !== "finished")
      .map((each) => [`Until ${each.device === "cpu" ? "RAM" : each.device} is full`, each.seconds_left, duration]),
  ];
}

function showWatch() {
  const { watch, part } = choices()[byId("watch").selectedIndex] ?? {};
  whenChanged("profile", watch?.profile, () => profileView.show(watch?.profile));
  // `gradwatch profile` keeps no history.
  byId("history").hidden = !watch || Boolean(watch.profile && !watch.columns.step);
  if (byId("history").hidden) return;
  byId("history").querySelector("h2").textContent = `Over the run${severalModels() && watch.state !== "running" ? ", which has ended" : ""}`;
  byId("tiles").replaceChildren(...tilesOf(watch, part).map(([label, value, format, remark]) => element("div", "card",
    element("dt", "quiet", label), element("dd", "", value == null ? "unknown" : format(value)), remark ? element("small", "quiet", remark) : null)));
  const key = new Map(watch.marks.map(([, tone, label]) => [`${tone} ${label}`, element("span", tone, element("i", "", tone === "change" ? "▲" : "▼"), label)]));
  byId("key").replaceChildren(...key.values());
  const columns = (part ?? watch).columns;
  const [drawnSteps, steps] = [(columns.seconds ?? []).filter((value) => value != null).length, part?.updates ?? watch.steps];
  byId("thinned").hidden = drawnSteps >= steps;
  byId("thinned").textContent = `${whole(drawnSteps)} of ${whole(steps)} steps are drawn: evenly spaced ones, and in each stretch those with the lowest and highest time, memory, graphs and nodes.`;
  charts.show({ ...watch, columns });
  byId("footer").textContent = `Prometheus knows this watch as model="${watch.model}"${watch.host ? `, on ${watch.host}` : ""}. Watching cost ${duration(watch.overhead_seconds)} in all.`;
}

function show() {
  const started = Math.min(...view.watches.map((watch) => watch.started));
  const ended = Math.max(...view.watches.map((watch) => watch.updated));
  byId("run").textContent = view.run ?? "";
  byId("when").textContent = view.run ? `started ${moment(started)}${view.live ? "" : `, ran for ${duration(Math.max(0, ended - started))}`}` : "";
  showVerdict();
  whenChanged("caveats", [view.caveats, view.others], () => {
    byId("caveats").replaceChildren(...(view.caveats ?? []).map((caveat) => element("li", "", ...prose(capital(caveat)))));
    byId("others").replaceChildren(...view.others.map((note) => element("li", "", capital(note))));
  });
  whenChanged("findings", [view.findings, view.watches.length], showFindings);
  byId("findings").querySelectorAll(".now").forEach((line) => { line.textContent = line.words(); });
  whenChanged("outliers", view.outliers ?? {}, showOutliers);
  whenChanged("changes", [view.shape_changes, view.rounds, view.watches.length], () => showChanges(byId("changes"), view, whose));
  showChoice();
  showWatch();
}

function heard(fresh) {
  answering = fresh?.job ?? null;
  if (fresh) byId("lock").hidden = true;
  if (fresh && (fresh.job === view.job || !view.job)) {
    // An answer can be overtaken by the one that tells of the end.
    if (!view.job || fresh.time >= view.time) view = fresh;
  } else if (fresh && !(fresh.job === successor?.job && fresh.time < successor.time)) {
    successor = fresh;
  }
  if (view.job) {
    byId("content").hidden = false;
    if (fresh) show();
    else showVerdict();
  }
}

byId("watch").addEventListener("change", () => {
  // The tab's history keeps this over a reload.
  history.replaceState({ choice: byId("watch").value }, "");
  charts.zoom = null;
  showWatch();
});
byId("successor").lastChild.addEventListener("click", () => {
  [view, successor] = [successor, null];
  charts.zoomTo(null);
  show();
});
byId("content").hidden = view.job === "";
if (view.job !== "") show();
if (view.live) {
  const connection = new Connection(heard, (wasGiven) => {
    byId("lock").hidden = false;
    byId("lock").querySelector("[role=alert]").textContent = wasGiven ? "That is not this job's token." : "";
  });
  byId("lock").addEventListener("submit", (event) => {
    event.preventDefault();
    connection.token = byId("token").value;
    connection.ask();
  });
  new InsideView(byId("inside"), connection);
  connection.start();
}
