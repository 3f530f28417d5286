// One watch's charts. They share a cursor and a zoom, and are updated in place so that both survive a refresh.

const CATEGORIES = {
  parameters: "blue", gradients: "teal", optimizer: "violet", buffers: "olive",
  activations: "sky", other: "grey", retained: "red",
};
const MARK_ORDER = ["info", "change", "warning", "critical"];
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((lead) => lead * 10 ** power)).flat();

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
    { title: "Step time", value: duration, clipped: true, series: [line("seconds", "time", "blue"), ...phases] },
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

function lastKnown(values, row) {
  while (row > 0 && values[row] == null) row -= 1;
  return values[row];
}

// A warm-up step or a checkpoint can take a thousand times the usual, and would flatten all the rest.
function usualMost(plot) {
  const [first, last] = plot.series[0].idxs ?? [0, Infinity];
  const values = plot.data[1].slice(first, last + 1).filter((value) => value != null).sort((a, b) => a - b);
  return values.length < 20 ? Infinity : 2 * values[Math.floor(values.length * 0.95)];
}

class Charts {
  constructor(container) {
    this.container = container;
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
    } else {
      this.plots.forEach((plot, index) => plot.setData(plotted(specs[index], watch.columns)));
    }
  }

  zoomTo(range) {
    this.zoom = range;
    this.plots.forEach((plot) => plot.setData(plot.data));
  }

  stepRange() {
    const steps = [...this.watch.columns.step, ...this.watch.marks.map(([step]) => step)];
    return this.zoom ?? [0, Math.max(...steps)];
  }

  options(spec, figure) {
    const axis = { stroke: colour("quiet"), font: "11px system-ui, sans-serif", ticks: { show: false }, grid: { stroke: colour("grid"), width: 1 } };
    const legend = (column, format) => (plot, _value, _series, row) => {
      const values = this.watch.columns[column] ?? [];
      const value = lastKnown(values, row ?? values.length - 1);
      return value == null ? "–" : format(value);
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
        y: { range: (plot, _, most) => [0, 1.08 * (Math.max(spec.least ?? 0, Math.min(most, spec.clipped ? usualMost(plot) : most)) || 1)] },
      },
      axes: [
        { ...axis, size: 26, gap: 2, space: 60, incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map(compact) },
        { ...axis, size: 58, space: 28, ...(spec.steps && { incrs: spec.steps }), values: (_, ticks) => ticks.map((tick) => (spec.tick ?? spec.value)(tick)) },
      ],
      bands: stacked.slice(1).map((_, index) => ({ series: [index + 2, index + 1] })),
      series: [
        { label: "step", value: legend("step", (step) => whole(Math.min(step, this.watch.steps))) },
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
