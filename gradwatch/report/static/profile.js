// One watch's profile: an icicle chart of memory by module, the step's memory by phase, and the advice.

const USES = [
  ["saved_bytes", "saved for backward", "sky"], ["parameter_bytes", "parameters", "blue"],
  ["gradient_bytes", "gradients", "teal"], ["optimizer_bytes", "optimizer state", "violet"],
];
const PHASE_TONES = { data: "grey", forward: "sky", backward: "teal", update: "violet" };
// A narrower cell cannot be seen or clicked. It shows once its parent is zoomed into.
const NARROWEST = 0.002;
const DEEPEST = 12;

function moduleTree(modules) {
  const branch = (name, label, parent) => ({ name, label, parent, children: new Map(), sums: {} });
  const root = branch("", "all", null);
  for (const module of modules) {
    const path = [root];
    for (const part of module.name === "(model)" ? [] : module.name.split(".")) {
      const parent = path.at(-1);
      if (!parent.children.has(part)) parent.children.set(part, branch(parent.name ? `${parent.name}.${part}` : part, part, parent));
      path.push(parent.children.get(part));
    }
    path.at(-1).kind = module.kind;
    for (const each of path) for (const [use] of USES) each.sums[use] = (each.sums[use] ?? 0) + (module[use] ?? 0);
  }
  return root;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const swatch = (tone, label) => element("span", "", styled(element("i", "swatch"), { background: `var(--${tone})` }), label);

class ProfileView {
  constructor(section) {
    this.part = (name) => section.querySelector(`.${name}`);
    this.section = section;
    this.focus = "";
    this.part("use").append(element("option", "", "all memory"), ...USES.map(([, label]) => element("option", "", label)));
    this.part("use").addEventListener("change", () => this.drawIcicle());
  }

  show(profile) {
    this.section.hidden = !profile;
    if (!profile) return;
    this.tree = moduleTree(profile.modules);
    const peak = profile.peak_bytes != null &&
      `peak ${profile.peak_is_bound ? "at most " : ""}${bytes(profile.peak_bytes)}${profile.peak_phase ? ` in ${profile.peak_phase}` : ""}` +
      (profile.peak_step ? `, as measured at step ${whole(profile.peak_step)}` : "");
    this.part("when").textContent = [`step ${whole(profile.step)}`, profile.device, peak].filter(Boolean).join(" · ");
    this.drawIcicle();
    this.drawPhases(profile);
    this.part("advice").replaceChildren(...profile.advice.map((advice) =>
      element("li", "", advice.saves_bytes != null && element("b", "", `Saves ${bytes(advice.saves_bytes)}: `), ...prose(advice.text))));
    if (profile.peak_bytes == null) {
      this.part("advice").append(element("li", "quiet", ...prose("`watch.profile_next_step()` or `gradwatch profile` measures the peak, and what would lower it.")));
    }
    this.part("notes").replaceChildren(...profile.notes.map((note) => element("li", "", ...prose(note))));
    const [heading, ...rows] = profile.rows;
    const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
    this.part("modules").replaceChildren(element("thead", "", row("th", heading)), element("tbody", "", ...rows.map((cells) => row("td", cells))));
  }

  drawIcicle() {
    const chosen = this.part("use").selectedIndex;
    const uses = chosen ? [USES[chosen - 1]] : USES;
    const total = (branch) => uses.reduce((sum, [use]) => sum + (branch.sums[use] ?? 0), 0);
    const focus = this.focus.split(".").reduce((branch, part) => branch.children.get(part) ?? branch, this.tree);
    const cells = [];
    const add = (branch, row, left, width) => {
      const parts = uses.filter(([use]) => branch.sums[use]);
      const label = /^[\d*{]/.test(branch.label) && branch.kind ? `${branch.label} ${branch.kind}` : branch.label;
      const cell = element("button", "", element("span", "", `${label} ${bytes(total(branch))}`), element("div", "",
        ...parts.map(([use, , tone]) => styled(element("i"), { flexGrow: branch.sums[use], background: `var(--${tone})` }))));
      cell.title = [`${branch.name || "all"}${branch.kind ? ` (${branch.kind})` : ""}`, ...parts.map(([use, name]) => `${name} ${bytes(branch.sums[use])}`)].join("\n");
      cell.dataset.name = branch.name;
      cell.addEventListener("click", () => this.zoomTo(branch === focus ? branch.parent ?? branch : branch));
      cells.push(styled(cell, { gridRow: row + 1, marginLeft: `${100 * left}%`, width: `${100 * width}%` }));
    };
    const descend = (branch, row, left, depth) => {
      const width = total(branch) / (total(focus) || 1);
      if (branch !== focus && width < NARROWEST) return;
      add(branch, row, left, branch === focus ? 1 : width);
      for (const child of depth < DEEPEST ? branch.children.values() : []) {
        descend(child, row + 1, left, depth + 1);
        left += total(child) / (total(focus) || 1);
      }
    };
    const above = [];
    for (let branch = focus.parent; branch; branch = branch.parent) above.unshift(branch);
    above.forEach((branch, row) => add(branch, row, 0, 1));
    cells.forEach((cell) => cell.classList.add("above"));
    descend(focus, above.length, 0, 0);
    this.part("icicle").replaceChildren(...cells);
    this.part("uses").replaceChildren(...uses.map(([use, label, tone]) => swatch(tone, `${label} ${bytes(focus.sums[use] ?? 0)}`)));
  }

  zoomTo(branch) {
    this.focus = branch.name;
    this.drawIcicle();
    [...this.part("icicle").children].find((cell) => cell.dataset.name === branch.name).focus();
  }

  drawPhases(profile) {
    const known = profile.phases.filter((phase) => phase.peak_bytes != null);
    const levels = profile.levels.length ? profile.levels : known.map((phase) => [phase.name, phase.peak_bytes]);
    this.part("levels").hidden = !levels.length;
    this.part("levels").replaceChildren(...levels.map(([phase, level]) => {
      const bar = styled(element("i"), { height: `${100 * level / (profile.peak_bytes || 1)}%`, background: `var(--${PHASE_TONES[phase] ?? "grey"})` });
      bar.title = `${phase}: ${bytes(level)}`;
      return bar;
    }));
    const time = (field) => {
      const sum = profile.phases.reduce((all, phase) => all + (phase[field] ?? 0), 0);
      return (phase) => (phase[field] == null ? "unknown" : `${duration(phase[field])} (${whole(100 * phase[field] / (sum || 1))}%)`);
    };
    const columns = [
      [profile.device === "cpu" ? "Time" : "Host time", time("seconds")],
      profile.phases.some((phase) => phase.device_seconds != null) && ["Device time", time("device_seconds")],
      known.length && ["Peak", (phase) => (phase.peak_bytes == null ? "unknown" : `${phase.peak_is_bound ? "at most " : ""}${bytes(phase.peak_bytes)}`)],
    ].filter(Boolean);
    this.part("phases").replaceChildren(
      element("tr", "", element("th", "", "Phase"), ...columns.map(([title]) => element("th", "", title))),
      ...profile.phases.map((phase) => element("tr", "",
        element("td", "", swatch(PHASE_TONES[phase.name] ?? "grey", phase.name)), ...columns.map(([, write]) => element("td", "", write(phase))))));
  }
}
