"""An SVG bar chart of each workload's CPU, relative to vllm-rs."""

from html import escape

from benchmarks.results import REFERENCE, SERVERS
from benchmarks.workloads import SAME_IN_CHAT, WORKLOADS

_COLOURS = {"prefrontal": "#0b6bcb", "vllm-rs": "#e08a1e", "vllm": "#aab2bb"}
_INK, _FAINT = "#1f2328", "#59636e"
_WIDTH, _LEFT, _TOP, _BAR, _GAP = 760, 104, 100, 16, 16
# A linear scale on which the close race can be read. Longer bars are shown broken.
_PIXELS_PER_UNIT, _LONGEST = 190, 3


def draw(results):
    """An SVG bar chart of each workload's CPU time, relative to vllm-rs. None with nothing to compare."""
    servers = results.servers("cost")
    workloads = [
        name for name in WORKLOADS if name not in SAME_IN_CHAT and results.relative_cost(name, REFERENCE)
    ]
    if not workloads:
        return None
    pitch = len(servers) * _BAR + _GAP
    bottom = _TOP + len(workloads) * pitch - _GAP
    shapes = [*_heading(results.setting, servers), *_grid(bottom)]
    for row, workload in enumerate(workloads):
        top = _TOP + row * pitch
        shapes.append(_text(_LEFT - 12, top + len(servers) * _BAR // 2 + 4, workload, size=13, anchor="end"))
        for place, server in enumerate(servers):
            if (value := results.relative_cost(workload, server)) is not None:
                shapes += _bar(top + place * _BAR, value, _COLOURS[server])
    height = bottom + 44
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" role="img">',
            "<title>Front-end CPU time of each workload, relative to vllm-rs</title>",
            _rect(0, 0, _WIDTH, height, "#fff"),
            *shapes,
            "</svg>\n",
        ]
    )


def _heading(setting, servers):
    yield _text(20, 30, "Front-end CPU time, relative to vllm-rs", size=17)
    note = "Lower is better. {cores} cores of {processor}, vLLM {vllm}.".format(**setting)
    yield _text(20, 50, note, colour=_FAINT)
    for place, server in enumerate(servers):
        x = _LEFT + place * 110
        yield _rect(x, 67, 12, 12, _COLOURS[server])
        yield _text(x + 18, 77, SERVERS[server])


def _grid(bottom):
    for unit in range(_LONGEST):
        x = _LEFT + unit * _PIXELS_PER_UNIT
        yield _rect(x, _TOP - 6, 1, bottom - _TOP + 12, "#dfe3e8")
        yield _text(x, bottom + 22, f"{unit}×", anchor="middle", colour=_FAINT)


def _bar(y, value, colour):
    width = round(min(value, _LONGEST) * _PIXELS_PER_UNIT)
    yield _rect(_LEFT, y, width, _BAR - 2, colour)
    if value > _LONGEST:
        for offset in (30, 22):
            yield _rect(_LEFT + width - offset, y, 4, _BAR - 2, "#fff")
    yield _text(_LEFT + width + 6, y + 11, f"{value:.{1 if value > _LONGEST else 2}f}×")


def _rect(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x, y, text, size=12, anchor="start", colour=_INK):
    style = f'font-size="{size}" text-anchor="{anchor}" fill="{colour}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
