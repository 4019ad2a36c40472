"""A race's rates as an SVG bar chart. Each workload has its own scale."""

from html import escape

LABELS, BARS, ROW = 190, 440, 22


def draw_chart(rates: dict[str, dict[str, float]]) -> str:
    """The first contender of each workload is ours."""
    marks, y = ['<text x="12" y="22" font-weight="bold">Output tokens a second</text>'], 36
    for title, field in rates.items():
        marks.append(f'<text x="12" y="{y + 14}" font-weight="bold">{escape(title)}</text>')
        for place, (name, rate) in enumerate(field.items()):
            width, colour = BARS * rate / max(field.values()), "#9aa5b1" if place else "#2563eb"
            marks += [
                f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABELS}" y="{y}" width="{width:.0f}" height="18" fill="{colour}"/>',
                f'<text x="{LABELS + width + 6:.0f}" y="{y + 14}">{rate:.0f}</text>',
            ]
            y += ROW
        y += 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + 60}" height="{y}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2933">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(marks) + "\n</svg>\n"
    )
