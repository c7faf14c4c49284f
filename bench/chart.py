"""The results as bar charts in one SVG."""

from statistics import median

from bench.contenders import CITADEL
from bench.report import grouped

_WIDTH, _ROW, _LABEL_WIDTH, _LONGEST_BAR = 760, 20, 280, 400
_OURS, _OTHERS, _SECOND = "#1a66c2", "#8a939e", "#e0a030"
_KINDS = ("signer", "shape", "ca")
_PANELS = (
    ("storm", "Restart storm: seconds until every sidecar has its certificate", ("ca",), ("seconds",), ".1f"),
    ("storm", "Restart storm: the CA's peak memory, MiB", ("ca",), ("peak_mib",), ",.0f"),
    ("cost", "Certificates a second", _KINDS, ("per_second",), ",.0f"),
    (
        "cost",
        f'Latency, ms: the median, and <tspan fill="{_SECOND}">up to p99</tspan>',
        _KINDS,
        ("p50_ms", "tail"),
        ",.0f",
    ),
    (
        "cost",
        f'CPU for each certificate, ms: in the CA, and <tspan fill="{_SECOND}">in the API server</tspan>',
        _KINDS,
        ("ca_ms", "api_ms"),
        ".2f",
    ),
)


def chart(results):
    """None if no experiment that it shows was run."""
    parts, top = [], 8
    for experiment, title, labels, figures, form in _PANELS:
        if experiment not in results:
            continue
        bars = {key: [_figure(runs, name) for name in figures] for key, runs in grouped(results[experiment], labels)}
        scale, group = _LONGEST_BAR / max(map(sum, bars.values())), None
        parts.append(f'<text x="12" y="{top + _ROW}" font-weight="bold">{title}</text>')
        top += _ROW + 4
        for (*kind, name), values in bars.items():
            if kind != group:
                group, top = kind, top + 8
                parts.append(f'<text x="12" y="{top + 13}">{", ".join(kind)}</text>')
            parts += _bar(name, values, scale, top, form)
            top += _ROW
        top += 12
    if not parts:
        return None
    size = f'width="{_WIDTH}" height="{top}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _figure(runs, name):
    if name == "tail":
        return _figure(runs, "p99_ms") - _figure(runs, "p50_ms")
    return median(run[name] for run in runs)


def _bar(name, values, scale, top, form):
    left = _LABEL_WIDTH
    yield f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{name}</text>'
    for value, colour in zip(values, (_OURS if name == CITADEL else _OTHERS, _SECOND), strict=False):
        yield f'<rect x="{left:.1f}" y="{top}" width="{value * scale:.1f}" height="{_ROW - 4}" fill="{colour}"/>'
        left += value * scale
    yield f'<text x="{left + 6:.1f}" y="{top + 13}">{sum(values):{form}}</text>'
