"""The page and its sections, from top to bottom. A section with no data is left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from markupsafe import Markup

from kilnc.base.version import __version__
from kilnc.compiler.schedule import Schedule
from kilnc.measure.profile import summary
from kilnc.runtime import Model
from kilnc.tools.html_report import plots
from kilnc.tools.html_report.dataflow import dataflow
from kilnc.tools.html_report.markup import Content, bar, joined, shortened, table, tag

# Defence in depth: even a name that escaped quoting could neither run scripts nor fetch anything.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


@dataclass(frozen=True)
class Contents:
    title: str
    model: Model
    overview: dict[str, Any]
    inputs: str = ""  # Those that the model was measured on: their origin and shapes.
    loops: Mapping[int, str] = field(default_factory=dict)  # By kernel number, like `trials`.
    trials: Mapping[int, Sequence[float]] = field(default_factory=dict)
    errors: Sequence[dict[str, Any]] = ()  # From `kilnc.track`.

    @property
    def kernels(self) -> list[dict[str, Any]]:
        return list(self.overview["kernels"])

    @property
    def seconds(self) -> float:
        return float(sum(kernel["seconds"] for kernel in self.kernels))


def format_page(contents: Contents) -> str:
    renderers = {
        "Graph": _graph,
        "Roofline": _roofline,
        "Profile": _profile,
        "Tuning": _tuning,
        "Compression": _compression,
        "Kernels": _kernels,
    }
    sections = {title: body for title, render in renderers.items() if (body := render(contents))}
    style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", f"{contents.title} · kilnc"), tag("style", style))
    body = tag(
        "body",
        tag("h1", contents.title),
        _summary(contents),
        tag("nav", (tag("a", title, href=f"#{title.lower()}") for title in sections)),
        (tag("section", tag("h2", x), html, id=x.lower()) for x, html in sections.items()),
        tag("footer", f"kilnc {__version__}"),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _summary(contents: Contents) -> Markup:
    overview = contents.overview
    facts = {
        "in native kernels": contents.seconds and f"{contents.seconds * 1e3:.3g} ms",
        "kernels": len(contents.kernels),
        "launches": sum(kernel["launches"] for kernel in contents.kernels),
        "of packed weights": f"{overview['weight_bytes'] / 1e6:.3g} MB",
        "threads": overview["threads"],
        "target": overview["target"],
    }
    shown = (tag("div", tag("b", value), noun) for noun, value in facts.items() if value)
    origin = tag("p", f"Measured on {contents.inputs}.") if contents.seconds else None
    return joined(tag("div", shown, class_="facts"), origin)


def _graph(contents: Contents) -> Content:
    regions = (
        (region.backend, len(region.nodes), shortened("".join(region.nodes[:1]), 60), region.reason)
        for region in contents.model.placement
    )
    return joined(
        table(["Backend", ">Nodes", "First node", "Reason"], regions),
        tag("p", "One row per kernel launch, in order. Lines join producers to consumers."),
        dataflow(contents.model),
    )


def _roofline(contents: Contents) -> Content:
    if not (limits := contents.overview.get("roofline")):
        return None
    peak, bandwidth = limits["operations_per_second"], limits["bytes_per_second"]
    legend = (
        f"This machine reaches {peak / 1e9:.0f} GFLOP/s, and {bandwidth / 1e9:.0f} GB/s on a "
        "working set as large as the weights. Each dot is a GEMM or convolution kernel, sized by "
        "its share of the time. A kernel whose data fits a faster cache can lie above the roof."
    )
    return joined(tag("p", legend), plots.roofline(contents.kernels, peak, bandwidth))


def _link(kernel: dict[str, Any]) -> Markup:
    return tag("a", _title(kernel), href=f"#kernel-{kernel['number']}")


def _title(kernel: dict[str, Any]) -> str:
    return f"{kernel['number']}: {summary(kernel['operators'])}"


def _profile(contents: Contents) -> Content:
    if not contents.seconds:
        return None

    def row(kernel: dict[str, Any]) -> list[Content]:
        share, seconds = kernel["seconds"] / contents.seconds, max(kernel["seconds"], 1e-9)
        rates = (f"{kernel[key] / seconds / 1e9:.0f}" for key in ("operations", "bytes"))
        times = f"{seconds * 1e3:.3f}", [f"{share:.0%} ", bar(share)]
        shape, of_roofline = " x ".join(kernel["shape"]), f"{kernel['of_roofline']:.0%}"
        return [_link(kernel), shape, kernel["launches"], *times, *rates, of_roofline]

    rate_columns = [">GFLOP/s", ">GB/s", ">Of roofline"]
    columns = ["Kernel", "Result", ">Launches", ">ms", ">Share", *rate_columns]
    rows = map(row, sorted(contents.kernels, key=lambda kernel: -kernel["seconds"]))
    return table(columns, rows)


def _tuning(contents: Contents) -> Content:
    figures = [
        tag("figure", plots.tuning_curve(trials), tag("figcaption", _link(kernel)))
        for kernel in contents.kernels
        if (trials := contents.trials.get(kernel["number"]))
    ]
    legend = "Each trial's time relative to the untuned kernel, and the best so far."
    return figures and joined(tag("p", legend), tag("div", figures, class_="figures"))


def _compression(contents: Contents) -> Content:
    maximum = max((row["added"] for row in contents.errors), default=0) or 1
    rows = [
        [
            *(row["node"], row["operator"], [f"{row['added']:.1e} ", bar(row["added"] / maximum)]),
            *(f"{row[key]:.1e}" for key in ("compressed_to_original", "compiled_to_original")),
        ]
        for row in contents.errors
    ]
    legend = f"Relative error against the original, the worst layers first, on {contents.inputs}."
    columns = ["Node", "Operator", ">Added here", ">As ONNX defines it", ">As compiled"]
    return rows and joined(tag("p", legend), table(columns, rows))


def _kernels(contents: Contents) -> Content:
    def details(kernel: dict[str, Any]) -> Markup:
        number, schedule = kernel["number"], str(Schedule.from_json(kernel["schedule"]))
        listings = {"Loops": contents.loops.get(number), "Schedule": schedule}
        body = tag(
            "div",
            tag("p", "Nodes: ", ", ".join(kernel["nodes"]) or "none", class_="nodes"),
            ([tag("h3", title), tag("pre", text)] for title, text in listings.items() if text),
            id=f"kernel-{number}",  # A browser opens what hides the target of a link.
        )
        shape = tag("span", " x ".join(kernel["shape"]))
        return tag("details", tag("summary", _title(kernel), shape), body)

    advice = "A .kiln file keeps only schedules. For the loops, inspect the ONNX model."
    return contents.kernels and joined(
        None if contents.loops else tag("p", advice), map(details, contents.kernels)
    )
