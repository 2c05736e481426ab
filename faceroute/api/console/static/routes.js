// The Routes view: charts of each route's traffic, cost and accuracy, refreshed by polling.

import * as api from "./api.js";
import { getSeriesColour, renderBar, renderStackedColumns } from "./charts.js";
import { createElement, createMutedText, findElement, loadLatest, setChildren } from "./dom.js";
import { formatCount, formatDateTime, formatInteger, formatMilliseconds, formatPercent, formatRateAsRatio, formatTime } from "./format.js";

const MIN_POLL_INTERVAL_MILLISECONDS = 3000;
// Summarizing a large ledger is slow. Waiting this multiple of a request's duration limits polling to a tenth of a core.
const POLL_INTERVAL_FACTOR = 10;
const SECONDS_PER_DAY = 86400;

const view = findElement("#routes-view");
const periodSelect = findElement("#period");
let pollTimer;

periodSelect.onchange = refreshSummary;

export function onEnter() {
  refreshSummary();
  const paragraph = findElement("#gallery-fmr p");
  if (!paragraph) return; // The card exists only for an admin key.
  api.getBundleStatus().then(
    (status) => setChildren(paragraph, formatGalleryFmr(status.site)),
    (error) => setChildren(paragraph, error.message),
  );
}

function formatGalleryFmr(adaptation) {
  if (!adaptation) return "The gallery measures this once 20 people are enrolled.";
  const { count, total } = adaptation.false_matches;
  let relation = "the same as";
  if (adaptation.threshold < adaptation.bundle_threshold) relation = "lower than";
  if (adaptation.threshold > adaptation.bundle_threshold) relation = "higher than";
  const measurement = `Among ${formatInteger(adaptation.people)} enrolled people, ${formatInteger(count)} of ${formatInteger(total)} comparisons match`;
  return `${measurement}; ${formatRateAsRatio(adaptation.asked)} is allowed. The threshold is ${relation} the bundle's own.`;
}

async function refreshSummary() {
  if (view.hidden) return;
  const startTime = performance.now();
  // If the response is late, mark the displayed figures as stale.
  const staleTimer = setTimeout(() => view.classList.add("stale"), MIN_POLL_INTERVAL_MILLISECONDS);
  const since = periodSelect.value && Date.now() / 1000 - periodSelect.value;
  if (!document.hidden) await loadLatest(view, () => api.getRouteSummary(since), showSummary);
  clearTimeout(staleTimer);
  clearTimeout(pollTimer);
  const elapsedMilliseconds = Math.min(performance.now() - startTime, MIN_POLL_INTERVAL_MILLISECONDS);
  pollTimer = setTimeout(refreshSummary, Math.max(MIN_POLL_INTERVAL_MILLISECONDS, POLL_INTERVAL_FACTOR * elapsedMilliseconds));
}

function showSummary(summary) {
  view.classList.toggle("stale", !summary);
  if (!summary) return;
  showTotals(summary);
  showTraffic(summary);
  showRoutes(summary.routes);
  showTreatments(summary.treatments);
}

const sumValues = (values) => values.reduce((total, value) => total + value, 0);

function showTotals({ decisions, retakes, routes, identifications }) {
  const meanMilliseconds = sumValues(routes.map((route) => route.share * route.milliseconds));
  const totals = {
    Verifications: formatInteger(decisions),
    Matches: formatInteger(sumValues(routes.map((route) => route.matches))),
    Retakes: formatInteger(retakes),
    "Mean time": routes.length ? formatMilliseconds(meanMilliseconds) : "–",
    Identifications: formatInteger(sumValues(Object.values(identifications))),
    Identified: formatInteger(identifications.identified),
  };
  const renderTotal = ([label, value]) =>
    createElement("div", {}, createElement("dt", { className: "muted" }, label), createElement("dd", {}, value));
  setChildren(findElement("#totals"), Object.entries(totals).map(renderTotal));
}

function showTraffic({ traffic, since, until }) {
  const maxCount = Math.max(1, ...traffic.map((counts) => sumValues(Object.values(counts))));
  const columns = traffic.map((counts) => Object.entries(counts).sort());
  const seriesNames = [...new Set(traffic.flatMap(Object.keys))].sort();
  const axisLabels = [since, (since + until) / 2, until].map((unixSeconds) => formatAxisLabel(unixSeconds, until - since));
  setChildren(findElement("#period-summary"), `From ${formatDateTime(since)} to ${formatDateTime(until)}, for the bundle in use.`);
  setChildren(findElement("#traffic-max"), `${formatCount(maxCount, "decision")} in one step`);
  setChildren(findElement("#traffic"), renderStackedColumns(columns, maxCount));
  setChildren(findElement("#axis"), axisLabels.map((label) => createElement("span", {}, label)));
  setChildren(findElement("#legend"), seriesNames.map((name) => createElement("li", { "--colour": getSeriesColour(name) }, name)));
}

function formatAxisLabel(unixSeconds, periodSeconds) {
  if (periodSeconds > SECONDS_PER_DAY / 2) return formatDateTime(unixSeconds);
  return formatTime(unixSeconds, periodSeconds < 600 ? "medium" : "short");
}

function showRoutes(routes) {
  const maxMilliseconds = Math.max(...routes.map((route) => route.milliseconds));
  const cellRenderersByChartId = {
    "traffic-fraction": (route) => [renderBar(route.share), renderValue(formatPercent(route.share), formatInteger(route.decisions))],
    cost: (route) => renderCostCells(route.milliseconds, maxMilliseconds),
    accuracy: (route) => renderRateCells(route.accuracy, "no truth reported"),
    "false-matches": (route) => renderRateCells(route.fmr, "none reported"),
    "false-rejects": (route) => renderRateCells(route.fnmr, "none reported"),
    agreement: (route) => renderRateCells(route.agreement, "not rechecked"),
  };
  for (const [chartId, renderCells] of Object.entries(cellRenderersByChartId)) {
    showChart(chartId, routes.map((route) => renderChartRow(route.route, renderCells(route))), "No decisions yet.");
  }
  setChildren(findElement("#suspensions"), routes.filter((route) => route.suspended).map(renderSuspension));
}

function showTreatments(treatments) {
  const renderTreatmentRow = ({ treatment, share: fraction, milliseconds, accuracy }) => {
    let detail = `${formatMilliseconds(milliseconds)} a decision`;
    if (accuracy.total) detail += `, ${formatPercent(accuracy.rate)} right`;
    return renderChartRow(treatment, [renderBar(fraction), renderValue(formatPercent(fraction), detail)]);
  };
  showChart("treatments", treatments.map(renderTreatmentRow), "None so far.");
}

function showChart(chartId, rows, emptyText) {
  setChildren(findElement(`#${chartId} table`), rows.length ? rows : createElement("caption", {}, createMutedText(emptyText)));
}

function renderChartRow(name, cells) {
  const header = createElement("th", { scope: "row" }, name);
  return createElement("tr", { "--colour": getSeriesColour(name) }, header, cells.map((cell) => createElement("td", {}, cell)));
}

function renderCostCells(milliseconds, maxMilliseconds) {
  if (milliseconds === null) return renderEmptyCells("no decisions");
  return [renderBar(milliseconds / maxMilliseconds), renderValue(formatMilliseconds(milliseconds))];
}

function renderRateCells({ count, total, rate, low, high }, emptyText) {
  if (!total) return renderEmptyCells(emptyText);
  return [renderBar(rate, { interval: [low, high] }), renderValue(formatPercent(rate), `${formatInteger(count)} of ${formatInteger(total)}`)];
}

const renderEmptyCells = (text) => [renderBar(0), createMutedText(text)];

function renderValue(value, detail) {
  return [createElement("strong", {}, value), detail && createElement("span", { className: "muted" }, ` (${detail})`)];
}

function renderSuspension({ route, suspended: reason }) {
  const command = createElement("code", {}, `faceroute routes --resume ${route}`);
  return createElement("p", { className: "notice failure" }, `${route} is suspended: ${reason}. Undo with `, command);
}
