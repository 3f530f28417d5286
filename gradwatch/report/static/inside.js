// Asks a live job for its stacks, for who holds its memory, and for the peak of its next step.

const POLL_MS = 200;
const STEPS_OF_GROWTH = 20;

// A picture comes as nested [tag, style, children].
function drawn([tag, style, children]) {
  const node = element(tag, "", ...children.map((child) => (typeof child === "string" ? child : drawn(child))));
  node.style.cssText = style;
  return node;
}

class InsideView {
  constructor(section, connection) {
    Object.assign(this, { section, connection });
    const [snapshot, growth, peak] = section.querySelectorAll("button");
    snapshot.addEventListener("click", () => this.attempt(() => this.inspect(0)));
    growth.addEventListener("click", () => this.attempt(() => this.inspect(STEPS_OF_GROWTH)));
    peak.addEventListener("click", () => this.attempt(() => this.measurePeak()));
  }

  say(text) {
    this.section.querySelector("[role=status]").textContent = text;
  }

  async attempt(work) {
    const buttons = this.section.querySelectorAll("button");
    buttons.forEach((button) => { button.disabled = true; });
    await work().catch((error) => this.say(`No answer: ${error.message}.`));
    buttons.forEach((button) => { button.disabled = false; });
  }

  async measurePeak() {
    await this.connection.post("inspect/peak");
    this.say("The next step will be measured. Its peak then shows under Profile.");
  }

  async inspect(steps) {
    const [holders, stacks] = [".holders", ".stacks"].map((name) => this.section.querySelector(name));
    const question = await this.connection.post(`inspect?steps=${steps}`);
    holders.replaceChildren();
    stacks.replaceChildren(...question.stacks.map((stack, index) => Object.assign(element("details", "",
      element("summary", "", `Stack of ${stack.name}${stack.is_training ? ", which trains" : ""}`),
      element("pre", "", stack.frames.map((frame) => `${frame.file}:${frame.line} in ${frame.function}\n    ${frame.source}`).join("\n"))),
    { open: index === 0 })));
    this.say(steps ? `Waiting for ${steps} steps.` : "Waiting for the training thread.");
    let answer;
    while ((answer = await this.connection.post(`inspect/answer?id=${question.id}`)).is_pending) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
    this.say(answer.snapshot ? capital(answer.title) : `There is no snapshot: ${answer.why_not}.`);
    const [heading, ...rows] = answer.rows ?? [];
    const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
    if (heading) holders.append(element("table", "", row("th", heading), ...rows.map((cells) => row("td", cells))));
    holders.append(...(answer.notes ?? []).map((note) => element("p", "quiet", capital(note))));
  }
}
