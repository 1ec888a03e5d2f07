// The whole run's step times, from the step log.
const LOG_SCALE_FROM = 8;

section("history", (find) => {
  const { rank, first, last, usual, long, profiled, windows, slowdowns, notes, data: loading } = data.history;
  const times = [...usual, ...long, ...profiled].map((point) => point[1]);
  const log = largest(times) > LOG_SCALE_FROM * median((usual.length ? usual : profiled.length ? profiled : long).map((point) => point[1]));
  const traced = (number) => data.timeline?.steps.find((step) => step.number === number);
  const bands = [
    ...slowdowns.map(([from, until]) => ({ from: from - 0.5, to: (until ?? last + 1) - 0.5, colour: "slow" })),
    ...windows.map(([index, from, to]) => ({ from: from - 0.5, to: to + 0.5, colour: "window", label: windows.length <= 3 && `window ${index}` })),
  ];
  const windowAt = (number) => windows.find(([, from, to]) => from <= number && number <= to);
  const figure = chart({
    title: `Step time on rank ${rank}, by step`,
    series: [
      { points: log ? [] : loading, shape: "line", colour: "communication", label: "of which loading data" },
      { points: usual, shape: usual.length > 1 ? "line" : "big dots", colour: "compute", label: "usual steps" },
      { points: profiled.map(([from, ns, to]) => [from, ns, to - 1]), shape: "big slices", colour: "quiet", label: "under the profiler" },
      { points: long, shape: "big dots", colour: "alert", label: "long steps" },
    ],
    legend: [windows.length && swatch("window", "window"), slowdowns.length && swatch("slow", "slowdown")].filter(Boolean),
    xRange: [first - 0.5, last + 0.5],
    formatX: count,
    formatY: duration,
    log,
    bands,
    describe: ([number, ns, last], one) =>
      `${one.shape === "big slices" && last > number ? `steps ${number} to ${last}` : `step ${number}`}: ${duration(ns)} (${one.label})${windowAt(number) ? `, in window ${windowAt(number)[0]}` : ""}${traced(number) ? ". Choose it for its timeline." : ""}`,
    onOpen: ([number]) => traced(number) && openView("timeline", { step: traced(number).id }),
  });
  find(".wide").append(figure, ...notesOf(notes));
});
