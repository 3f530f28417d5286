// One watch's charts. They share a cursor and a zoom, and are updated in place so that both survive a refresh.

const CATEGORIES = {
  parameters: "blue", gradients: "teal", optimizer: "violet", buffers: "olive",
  activations: "sky", data: "warning", other: "grey", retained: "red",
};
const MARK_ORDER = ["info", "change", "warning", "critical"];
// A finger that moves less is reading values.
const LEAST_DRAG_PX = 30;
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((lead) => lead * 10 ** power)).flat();

const DECADES = Array.from({ length: 14 }, (_, power) => 10 ** (power - 7));

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function chartSpecs(columns) {
  const line = (column, label, tone) => ({ column, label, tone });
  const devices = new Set(Object.keys(columns).map((name) => name.split(" ")[1]).filter(Boolean));
  const memory = [...devices].sort().reverse().map((device) => ({
    title: `Tensor memory, ${device}`, value: bytes, steps: BYTE_STEPS,
    series: [
      ...Object.entries(CATEGORIES).map(([name, tone]) => ({ ...line(`${name} ${device}`, name, tone), stacked: true })),
      line(`allocated ${device}`, "allocated", "text"),
      line(`reserved ${device}`, "reserved", "quiet"),
    ],
  }));
  const phases = Object.entries(PHASE_TONES).map(([name, tone]) => line(`${name}_seconds`, name, tone));
  const counts = { value: whole, tick: compact, steps: WHOLE_STEPS };
  return [
    ...memory,
    { title: "Retained graphs", ...counts, least: 4, series: [line("retained_graphs", "graphs", "red")] },
    { title: "Graph nodes", ...counts, series: [line("graph_nodes", "in the backward", "blue"), line("nodes_built", "built", "teal")] },
    // A stall can take a thousand times the usual, and on a plain scale one of them would hide the other.
    { title: "Step time", value: duration, logarithmic: true, series: [line("seconds", "time", "blue")] },
    { title: "Time by phase", value: duration, logarithmic: true, series: phases },
    { title: "Parameters", ...counts, series: [{ ...line("parameters", "elements", "violet"), stepped: true }] },
    { title: "Host memory", value: bytes, steps: BYTE_STEPS, series: [line("host", "in use", "blue"), line("workers", "workers", "teal")] },
  ]
    // A category that is zero throughout only crowds the legend.
    .map((spec) => ({ ...spec, series: spec.series.filter((each) => columns[each.column]?.some((value) => value || !each.stacked)) }))
    .filter((spec) => spec.series.length);
}

// Stacked series are drawn as running totals; the legend still shows each one's own value.
function plotted(spec, columns) {
  const stack = spec.series.filter((each) => each.stacked).map((each) => columns[each.column]);
  const sampled = columns.step.map((_, row) => stack.some((values) => values[row] != null));
  let total = columns.step.map(() => 0);
  return [columns.step, ...spec.series.map((each) => {
    if (!each.stacked) return columns[each.column];
    total = total.map((sum, row) => (sampled[row] ? sum + (columns[each.column][row] ?? 0) : null));
    return total;
  })];
}

function lastKnownRow(values, row) {
  while (row > 0 && values[row] == null) row -= 1;
  return row;
}

// Returns the least and the most of what is drawn between two steps, which includes the samples on either side.
function extent([steps, ...series], [from, to]) {
  const values = series.flatMap((column) => {
    const known = column.map((value, row) => [steps[row], value]).filter(([, value]) => value != null);
    const before = known.findLastIndex(([step]) => step <= from);
    const after = known.findIndex(([step]) => step >= to);
    return known.slice(Math.max(before, 0), after < 0 ? undefined : after + 1).map(([, value]) => value);
  });
  return [Math.min(...values.filter(Boolean)), Math.max(0, ...values)];
}

function decades([least, most]) {
  return [10 ** Math.floor(Math.log10(most ? least : 1e-6)), 10 ** Math.ceil(Math.log10(1.01 * (most || 1)))];
}

// Short labels serve only while they differ.
function stepLabels(ticks) {
  const short = ticks.map(compact);
  return new Set(short).size === short.length && ticks[1] - ticks[0] >= ticks.at(-1) / 1000 ? short : ticks.map(whole);
}

// The first step warms up, and does not count.
function slowestStep(columns) {
  const pairs = (columns.seconds ?? []).map((seconds, row) => [columns.step[row], seconds]).filter(([step, seconds]) => step > 1 && seconds != null);
  return pairs.reduce((slowest, pair) => (pair[1] > (slowest[1] ?? 0) ? pair : slowest), []);
}

class Charts {
  constructor(container, buttons) {
    this.container = container;
    this.buttons = buttons;
    buttons.addEventListener("click", ({ target: { dataset } }) => (dataset.scale || dataset.shift) && this.move(Number(dataset.scale ?? 1), Number(dataset.shift ?? 0)));
    this.plots = [];
    new ResizeObserver(() => this.plots.forEach((plot) => plot.setSize(this.size(plot.root.parentNode)))).observe(container);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
      this.layout = null;
      if (this.watch) this.show(this.watch);
    });
  }

  size(figure) {
    return { width: figure.clientWidth - 20, height: 170 };
  }

  show(watch) {
    this.watch = watch;
    const specs = chartSpecs(watch.columns);
    const layout = JSON.stringify(specs);
    if (layout !== this.layout) {
      this.layout = layout;
      this.plots.forEach((plot) => plot.destroy());
      const figures = specs.map((spec) => element("figure", "card", element("figcaption", "", spec.title)));
      this.container.replaceChildren(...figures);
      if (!specs.length) this.container.append(element("p", "quiet", "No optimizer step has been seen."));
      this.plots = specs.map((spec, index) => new uPlot(this.options(spec, figures[index]), plotted(spec, watch.columns), figures[index]));
      this.plots.forEach((plot, index) => this.listen(plot, figures[index], specs[index].title));
      this.buttons.hidden = !specs.length;
    } else {
      this.plots.forEach((plot, index) => plot.setData(plotted(specs[index], watch.columns)));
    }
  }

  // uPlot follows only a mouse.
  listen(plot, figure, title) {
    const point = (left) => plot.setCursor({ left, top: 10 }, true, true);
    const leftOf = (event) => Math.min(Math.max(event.changedTouches[0].clientX - plot.over.getBoundingClientRect().left, 0), plot.over.clientWidth);
    const on = (kind, work) => plot.over.addEventListener(kind, (event) => work(leftOf(event)), { passive: true });
    let began = 0;
    const select = (left) => plot.setSelect({ left: Math.min(began, left), top: 0, width: Math.abs(left - began), height: plot.over.clientHeight }, false);
    on("touchstart", (left) => point(began = left));
    on("touchmove", (left) => { point(left); select(left); });
    on("touchend", (left) => (Math.abs(left - began) < LEAST_DRAG_PX ? select(began) : this.zoomToSelection(plot)));
    on("touchcancel", () => select(began));
    Object.assign(figure, { tabIndex: 0, ariaLabel: `${title}. Arrow keys read its values; plus and minus zoom.` });
    figure.addEventListener("keydown", (event) => {
      const [first, last] = plot.series[0].idxs;
      const stride = event.shiftKey ? Math.ceil((last - first) / 20) : 1;
      const row = { ArrowLeft: (plot.cursor.idx ?? last + 1) - stride, ArrowRight: (plot.cursor.idx ?? first - 1) + stride, Home: first, End: last }[event.key];
      const scale = { "+": 0.5, "=": 0.5, "-": 2, "0": Infinity }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey || (row == null && !scale)) return;
      event.preventDefault();
      const step = plot.data[0][Math.min(Math.max(row ?? plot.cursor.idx ?? last, first), last)];
      if (scale) this.move(scale, 0, step);
      requestAnimationFrame(() => point(plot.valToPos(step, "x")));
    });
  }

  // Scales the range about a step, or else its middle, and shifts it by a share of its width.
  move(scale, shift, about) {
    const [[from, to], [, end]] = [this.stepRange(), this.wholeRange()];
    const width = Math.min(end, Math.max(4, Math.round((to - from) * scale)));
    const start = Math.round(Math.min(Math.max((about ?? (from + to) / 2) + (shift - 0.5) * width, 0), end - width));
    this.zoomTo(width < end ? [start, start + width] : null);
  }

  zoomTo(range) {
    this.zoom = range;
    this.plots.forEach((plot) => plot.setData(plot.data));
  }

  wholeRange() {
    return [0, Math.max(...this.watch.columns.step, ...this.watch.marks.map(([step]) => step))];
  }

  stepRange() {
    return this.zoom ?? this.wholeRange();
  }

  // The legend has the row under the cursor, or else the last in view.
  rowShown(row) {
    const [, to] = this.stepRange();
    const last = this.watch.columns.step.findLastIndex((step) => step <= to);
    return Math.max(0, Math.min(row ?? last, last));
  }

  options(spec, figure) {
    const axis = { stroke: colour("quiet"), font: "11px system-ui, sans-serif", ticks: { show: false }, grid: { stroke: colour("grid"), width: 1 } };
    const legend = (column, format) => (plot, _value, _series, row) => {
      const values = this.watch.columns[column] ?? [];
      const value = values[lastKnownRow(values, this.rowShown(row))];
      return value == null ? "–" : format(value);
    };
    // A sample is shown with the step that it was taken in, and never as that of a later one.
    const step = (plot, _value, _series, row) => {
      const { columns, steps } = this.watch;
      const own = lastKnownRow(columns[spec.series[0].column] ?? [], this.rowShown(row));
      const [from] = this.stepRange();
      return columns.step[own] < from ? `before ${whole(from)}` : whole(Math.min(columns.step[own], steps));
    };
    const stacked = spec.series.filter((each) => each.stacked);
    return {
      ...this.size(figure),
      padding: [14, 14, 0, 0],
      cursor: {
        y: false, points: { show: false }, sync: { key: "steps" }, drag: { setScale: false },
        bind: { dblclick: () => () => this.zoomTo(null) },
      },
      legend: { markers: { width: 0, fill: (_, index) => (index ? colour(spec.series[index - 1].tone) : null) } },
      scales: {
        x: { time: false, range: () => this.stepRange() },
        y: spec.logarithmic
          ? { distr: 3, range: (plot) => decades(extent(plot.data, this.stepRange())) }
          : { range: (plot) => [0, 1.08 * (Math.max(spec.least ?? 0, extent(plot.data, this.stepRange())[1]) || 1)] },
      },
      axes: [
        { ...axis, size: 26, gap: 2, space: 60, incrs: WHOLE_STEPS, values: (_, ticks) => stepLabels(ticks) },
        { ...axis, size: 58, space: 28, ...(spec.steps && { incrs: spec.steps }), ...(spec.logarithmic && { splits: (_, axis, least, most) => DECADES.filter((each) => each >= 0.99 * least && each <= 1.01 * most), filter: (_, ticks) => ticks }),
          values: (_, ticks) => ticks.map((tick) => (spec.tick ?? spec.value)(tick)) },
      ],
      bands: stacked.slice(1).map((_, index) => ({ series: [index + 2, index + 1] })),
      series: [
        { label: "step", value: step },
        ...spec.series.map((each) => ({
          label: each.label, value: legend(each.column, spec.value), stroke: colour(each.tone), spanGaps: true,
          width: each.stacked ? 1 : 1.5,
          fill: each.stacked ? `${colour(each.tone)}88` : spec.series.length === 1 ? `${colour(each.tone)}18` : undefined,
          points: { show: (plot, index) => plot.data[index].filter((value) => value != null).length === 1 },
          ...(each.stepped && { paths: uPlot.paths.stepped({ align: 1 }) }),
        })),
      ],
      hooks: { draw: [(plot) => this.drawMarks(plot)], setSelect: [(plot) => this.zoomToSelection(plot)] },
    };
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width < 5) return;
    const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
    this.plots.forEach((each) => each.setSelect({ width: 0, height: 0 }, false));
    this.zoomTo(range);
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    ctx.save();
    ctx.lineWidth = unit;
    ctx.setLineDash([3 * unit, 3 * unit]);
    for (const tone of MARK_ORDER) {
      const steps = this.watch.marks.filter((mark) => mark[1] === tone).map(([step]) => step);
      ctx.strokeStyle = ctx.fillStyle = colour(tone);
      for (const step of steps.filter((each) => each >= plot.scales.x.min && each <= plot.scales.x.max)) {
        const x = Math.round(plot.valToPos(step, "x", true)) + 0.5;
        // Pruning on every step would otherwise paint over the data.
        if (steps.length <= 30) ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
        // A finding often follows a shape change by one step, so their marks sit at opposite ends.
        const [tip, rise] = tone === "change" ? [bbox.top + bbox.height - 7 * unit, 7] : [bbox.top, -7];
        ctx.fill(new Path2D(`M${x} ${tip}l${-4 * unit} ${rise * unit}h${8 * unit}z`));
      }
    }
    ctx.restore();
  }
}
