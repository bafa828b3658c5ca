"""A layout as a grid: a row for each slot, with a mark under each slot that it sees."""

from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from bothways.report.text import visible


def layout_picture(description: dict[str, Any]) -> Text:
    slots = description["slots"]
    names = [visible(slot["token"]) for slot in slots]
    width = max(len("token"), *map(cell_len, names))
    digits = " ".join(str(column % 10) for column in range(len(slots)))
    has_targets = any(slot["predicts"] is not None for slot in slots)

    picture = Text(f"{description['kind']} layout: each row sees the slots marked ■\n", "")
    picture.append(f"slot  position  {'token':{width}}  {digits}{'  predicts' * has_targets}", "dim")
    for row, (slot, name) in enumerate(zip(slots, names, strict=True)):
        picture.append(f"\n{row:4}  {slot['position']:8}  {set_cell_size(name, width)} ")
        for column in range(len(slots)):
            picture.append(*((" ■", "cyan") if column in slot["sees"] else (" ·", "dim")))
        if slot["predicts"] is not None:
            picture.append(f"  {visible(slot['predicts'])}", "bold")
    return picture
