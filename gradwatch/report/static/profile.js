// One watch's profile: an icicle chart of memory by module, the step's memory by phase, and the advice.

const USES = [
  ["saved_bytes", "saved for backward", "sky"], ["parameter_bytes", "parameters", "blue"],
  ["gradient_bytes", "gradients", "teal"], ["optimizer_bytes", "optimizer state", "violet"],
];
const PHASE_TONES = { data: "grey", forward: "sky", backward: "teal", update: "violet" };
// Narrower cells have no room for a name, so they are summed into one.
const NARROWEST_PX = 44;
const DEEPEST = 12;

const newBranch = (name, label, parent) => ({ name, label, parent, children: new Map(), sums: {} });

function addTo(branch, figures) {
  for (const [use] of USES) branch.sums[use] = (branch.sums[use] ?? 0) + (figures[use] ?? 0);
}

// What a module with children holds itself gets a child of its own, so that children add up to their parent.
function moduleTree(modules) {
  const root = newBranch("", "all", null);
  const childOf = (parent, part) => {
    if (!parent.children.has(part)) parent.children.set(part, newBranch(parent.name ? `${parent.name}.${part}` : part, part, parent));
    return parent.children.get(part);
  };
  const branches = modules.map((module) => (module.name === "(model)" ? [] : module.name.split(".")).reduce(childOf, root));
  modules.forEach((module, index) => {
    let branch = Object.assign(branches[index], { kind: module.kind, count: module.count });
    if (branch.children.size) branch = childOf(branch, branch === root ? "(model)" : "(itself)");
    for (; branch; branch = branch.parent) addTo(branch, module);
  });
  return root;
}

function labelOf(branch) {
  const isNumbered = /^[\d*{]/.test(branch.label) && branch.kind;
  return isNumbered ? `${branch.count > 1 ? `${whole(branch.count)} × ` : `${branch.label} `}${branch.kind}` : branch.label;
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
    addEventListener("resize", () => this.tree && this.width !== this.part("icicle").clientWidth && this.drawIcicle());
  }

  show(profile) {
    this.section.hidden = !profile;
    if (!profile) return;
    this.tree = moduleTree(profile.modules);
    this.part("when").textContent = [`step ${whole(profile.step)}`, profile.device, profile.peak_line?.replace(":", "")].filter(Boolean).join(" · ");
    this.part("stages").replaceChildren(...profile.stage_lines.map((line) => element("li", "", ...prose(capital(line)))));
    this.part("explanations").replaceChildren(...profile.explanations.map((line) => element("li", "", capital(line))));
    this.drawIcicle();
    this.drawPhases(profile);
    this.part("advice").replaceChildren(...profile.advice.map((advice) =>
      element("li", "", advice.saves_bytes != null && element("b", "", `Saves ${bytes(advice.saves_bytes)}: `), ...prose(advice.text))));
    if (profile.peak_bytes == null) {
      this.part("advice").append(element("li", "quiet", `The peak was not measured, so there is no advice on it.${view.live ? " A button under Look inside measures it." : ""}`));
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
    this.width = this.part("icicle").clientWidth;
    const shareOf = (branch) => total(branch) / (total(focus) || 1);
    const add = (branch, row, left, width) => {
      const parts = uses.filter(([use]) => branch.sums[use]);
      const cell = element("button", "", element("span", "", `${labelOf(branch)} ${bytes(total(branch))}`), element("div", "",
        ...parts.map(([use, , tone]) => styled(element("i"), { flexGrow: branch.sums[use], background: `var(--${tone})` }))));
      cell.title = [`${branch.name || "all"}${branch.kind ? ` (${branch.kind})` : ""}`, ...parts.map(([use, name]) => `${name} ${bytes(branch.sums[use])}`)].join("\n");
      Object.assign(cell.dataset, { name: branch.name, bytes: total(branch) }, branch.parent && { parent: branch.parent.name });
      cell.addEventListener("click", () => this.zoomTo(branch === focus || branch.isRest ? branch.parent ?? branch : branch));
      cells.push(styled(cell, { gridRow: row + 1, marginLeft: `${100 * left}%`, width: `${100 * width}%` }));
    };
    const partsOf = (branch) => [...branch.children.values()].filter(total);
    const withRest = (branch) => {
      const narrow = partsOf(branch).filter((child) => shareOf(child) * this.width < NARROWEST_PX);
      if (narrow.length < 2) return partsOf(branch);
      const label = `${whole(narrow.length)} smaller`;
      const rest = Object.assign(newBranch(`${branch.name} (${label})`.trim(), label, branch), { isRest: true });
      narrow.forEach((child) => addTo(rest, child.sums));
      return [...partsOf(branch).filter((child) => !narrow.includes(child)), rest];
    };
    const descend = (branch, row, left, depth) => {
      add(branch, row, left, branch === focus ? 1 : shareOf(branch));
      const hasRoom = depth < DEEPEST && (branch === focus || shareOf(branch) * this.width >= NARROWEST_PX);
      for (const child of hasRoom ? withRest(branch) : []) {
        descend(child, row + 1, left, depth + 1);
        left += shareOf(child);
      }
    };
    this.part("parts").replaceChildren(...partsOf(focus).sort((one, other) => total(other) - total(one)).map((child) => {
      const button = element("button", "", `${child.label}${labelOf(child) === child.label ? "" : ` (${child.kind})`} ${bytes(total(child))}`);
      button.addEventListener("click", () => this.zoomTo(child));
      return button;
    }));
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
    const top = Math.max(1, ...levels.map(([, level]) => level));
    this.part("levels-chart").hidden = !levels.length;
    this.part("axis").replaceChildren(...[top, top / 2, 0].map((level) => element("span", "", bytes(level))));
    this.part("levels").replaceChildren(...levels.map(([phase, level]) => {
      const bar = styled(element("i"), { height: `${100 * level / top}%`, background: `var(--${PHASE_TONES[phase] ?? "grey"})` });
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
