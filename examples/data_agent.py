"""The loop of a data agent: a model writes cells, a session runs them, and the model reads what they print.

The daemon's Python needs pandas and matplotlib. Put a call of your own model in place of `scripted_model`.
"""

from collections.abc import Callable
from pathlib import Path

import nscell

# Given the conversation so far, it returns the next cell, or None when it is done.
Model = Callable[[list[str]], str | None]
SALES = "region,amount\nnorth,120\nsouth,80\nnorth,45\neast,60\n"


def scripted_model(conversation: list[str]) -> str | None:
    """It guesses a column's name wrongly, reads the error and corrects itself."""
    if len(conversation) == 1:
        return "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales['revenue'].sum()"
    if "KeyError" in conversation[-1]:
        return "totals = sales.groupby('region')['amount'].sum()\ntotals.plot.bar()\ntotals.idxmax()"
    return None


def answer(question: str, model: Model, most_steps: int = 10) -> str | None:
    conversation, value = [question], None
    with nscell.Client().session(timeout=60) as session:
        session.write("sales.csv", SALES)
        for _ in range(most_steps):
            if (cell := model(conversation)) is None:
                break
            result = session.run(cell)
            conversation += [cell, result.summary()]
            value = result.value
            for image in result.images:
                Path("chart.png").write_bytes(image.data)
    return value


if __name__ == "__main__":
    print(answer("Which region in sales.csv has sold the most? Draw a chart.", scripted_model))
