"use strict";
// Draws the charts that charts.py describes, and works the filters.

const TONES = { prefill: "#d55e00", decode: "#56b4e9", heat1: "#f0c040", heat2: "#e66a00", heat3: "#c01818" };
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Bokeh would typeset text between dollar signs or escaped brackets as mathematics.
const literal = (text) => text.replace(/[$\\]/g, "$&\u200b");

function addLegend(figure, { chart, colours, cautions }) {
  const legend = figure.querySelector(".legend");
  const add = (text, swatch, className) => {
    const entry = legend.appendChild(document.createElement("span"));
    if (swatch) Object.assign(entry.appendChild(document.createElement("i")).style, swatch);
    entry.append(text);
    entry.className = className ?? "";
  };
  legend.replaceChildren();
  for (const series of new Map(chart.series.map((one) => [one.name, one])).values()) {
    add(series.name, { borderBottom: `4px ${series.dashed ? "dotted" : "solid"} ${colours[series.owner]}` });
  }
  for (const band of chart.bands) add(band.name, { background: TONES[band.tone], opacity: 0.4 });
  for (const caution of cautions) add(caution, null, "caution");
  if (chart.series.some((series) => series.dots.some((dot) => !dot[3]))) add("✕ invalid", null, "caution");
}

function ranges(chart) {
  const dots = chart.series.flatMap((series) => series.dots);
  const ruled = (vertical) => chart.rules.filter((rule) => rule.vertical === vertical).map((rule) => rule.at);
  // An interval far wider than the values is left to run off the chart.
  const bounds = dots.flatMap(([x, , , , low, high]) => (low ? [Math.max(low, x / 3), Math.min(high, x * 3)] : []));
  const xs = [...dots.map((dot) => dot[0]), ...bounds, ...ruled(true)];
  const [least, most] = [Math.min(...xs), Math.max(...xs)];
  const pad = (most - Math.min(least, 0)) * 0.05;
  const x = chart.strip ?? (chart.log_x ? [least / 1.25, most * 1.25] : [least > 0 ? 0 : least - pad, most + pad]);
  if (chart.rows) return { x, y: [...new Set(dots.map((dot) => literal(dot[1])))].reverse() };
  return { x, y: [0, Math.max(...dots.map((dot) => dot[1] ?? 0), ...ruled(false)) * 1.15 || 1] };
}

function logTicker([least, most], chart) {
  const own = [...new Set(chart.series.flatMap((series) => series.dots.map((dot) => dot[0])))];
  if (!chart.rows && own.length <= 10) return new Bokeh.FixedTicker({ ticks: own });
  const decades = Math.log10(most / least);
  // So short an axis might hold only one of 1, 2 and 5, and one tick gives no scale.
  if (decades <= 0.8) return new Bokeh.BasicTicker({ desired_num_ticks: 4 });
  const steps = decades > 2.5 ? [1] : decades > 1.2 ? [1, 3] : [1, 2, 5];
  const ticks = [];
  for (let power = Math.floor(Math.log10(least)); 10 ** power <= most; power++) {
    ticks.push(...steps.map((step) => step * 10 ** power));
  }
  return new Bokeh.FixedTicker({ ticks });
}

function style(plot, chart, x) {
  const quiet = theme("--quiet");
  plot.setv({ background_fill_color: null, border_fill_color: null, outline_line_color: null });
  for (const grid of [...plot.xgrid, ...plot.ygrid]) grid.grid_line_color = theme("--line");
  for (const axis of [...plot.xaxis, ...plot.yaxis]) {
    axis.setv({
      axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null,
      major_label_text_color: quiet, axis_label_text_color: quiet,
      axis_label_text_font_style: "normal", axis_label_text_font_size: "12px",
    });
  }
  const plain = () => new Bokeh.NumeralTickFormatter({ format: "0,0.[000]" });
  for (const axis of [...plot.xaxis, ...(chart.rows ? [] : plot.yaxis)]) axis.formatter = plain();
  if (chart.log_x) {
    const ticker = logTicker(x, chart);
    for (const part of [...plot.xaxis, ...plot.xgrid]) part.ticker = ticker;
  }
}

function addSeries(plot, series, color, chart) {
  const columns = (dots) => new Bokeh.ColumnDataSource({
    data: {
      x: dots.map((dot) => dot[0]),
      y: dots.map((dot) => (chart.rows ? literal(dot[1]) : dot[1] ?? NaN)),
      hover: dots.map((dot) => `${series.name}, ${dot[2]}`),
      marker: dots.map((dot) => (dot[3] ? "circle" : "x")),
      low: dots.map((dot) => dot[4] ?? dot[0]),
      high: dots.map((dot) => dot[5] ?? dot[0]),
    },
  });
  const [x, y] = [{ field: "x" }, { field: "y" }];
  const source = columns(series.dots);
  const dense = series.line && series.dots.length > 30 || chart.strip;
  if (chart.rows) plot.segment({ x0: { field: "low" }, x1: { field: "high" }, y0: y, y1: y, source, line_color: color, line_width: 3, line_alpha: 0.55 });
  if (series.line) {
    // A line skips over missing values, since a prompt's turn leaves a gap in the decode speed.
    const known = columns(series.dots.filter((dot) => dot[1] !== null));
    plot.line({ x, y, source: chart.y === "tokens/s" ? known : source, line_color: color, line_width: 2, line_dash: series.dashed ? "dotted" : "solid" });
  }
  return plot.scatter({ x, y, source, marker: { field: "marker" }, size: 8, color, line_width: 2, alpha: dense ? 0 : 1 });
}

function addRule(plot, rule, x) {
  const color = theme("--quiet");
  plot.add_layout(new Bokeh.Span({ location: rule.at, dimension: rule.vertical ? "height" : "width", line_color: color, line_dash: "dashed" }));
  const right = rule.vertical && rule.at > (x[0] + x[1]) / 2;
  const place = rule.vertical
    ? { x: rule.at, y: 2, y_units: "screen", x_offset: right ? -5 : 5, text_align: right ? "right" : "left" }
    : { x: 5, x_units: "screen", y: rule.at, y_offset: 3 };
  plot.add_layout(new Bokeh.Label({ ...place, text: literal(rule.name), text_color: color, text_font_size: "11px" }));
}

function draw(figure) {
  const data = JSON.parse(figure.querySelector("script").textContent);
  const { chart, colours } = data;
  const { x, y } = ranges(chart);
  const plot = Bokeh.Plotting.figure({
    height: chart.rows ? 70 + 26 * y.length : chart.strip ? 190 : 270,
    sizing_mode: "stretch_width",
    x_range: x, y_range: y,
    x_axis_type: chart.log_x ? "log" : "linear",
    x_axis_label: chart.x, y_axis_label: chart.y || null,
    min_border_left: chart.strip ? 70 : 5, min_border_right: 16,
    tools: "", toolbar_location: null,
  });
  style(plot, chart, x);
  for (const band of chart.bands) {
    const column = (side) => band.spans.map((span) => span[side]);
    if (band.spans.length) plot.quad({ left: column(0), right: column(1), bottom: 0, top: y[1], color: TONES[band.tone], fill_alpha: 0.2, line_alpha: 0 });
  }
  const renderers = chart.series.map((series) => addSeries(plot, series, colours[series.owner], chart));
  plot.add_tools(new Bokeh.HoverTool({ renderers, tooltips: '<span style="color: #111">@hover</span>' }));
  for (const rule of chart.rules) addRule(plot, rule, x);
  addLegend(figure, data);
  figure.querySelector(".plot").replaceChildren();
  return Bokeh.Plotting.show(plot, figure.querySelector(".plot"));
}

async function drawAll() {
  await Promise.all([...document.querySelectorAll("figure")].map(draw));
  document.body.dataset.drawn = "yes";
}

function filter(form) {
  const wanted = [...new FormData(form)].filter(([, value]) => value);
  for (const element of document.querySelectorAll("[data-tags]")) {
    const matches = (tags) => wanted.every(([name, value]) => tags[name] === value);
    element.hidden = wanted.length > 0 && !JSON.parse(element.dataset.tags).some(matches);
  }
  for (const table of document.querySelectorAll(".ranking .table")) {
    table.hidden = !table.querySelector("tbody tr:not([hidden])");
  }
}

Bokeh.set_log_level("warn");
document.querySelector(".filters")?.addEventListener("change", (event) => filter(event.currentTarget));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
