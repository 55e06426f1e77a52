"""Print Markdown tables that can stand in docs/performance.md as they are."""


def start(caption: str, label: str, *columns: str) -> None:
    """Print a caption and the head of a table, whose rows have a label and then figures."""
    print(f"\n{caption}:\n")
    row(label, *columns)
    row("---", *["---:"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def on_threads(count: int) -> str:
    return "on one thread" if count == 1 else f"on {count} threads"
