"""Print the project's dependencies and those of tracing, less the large ones of the workers."""

import re
import tomllib
from pathlib import Path

NOT_NEEDED = {"py-rattler", "torch", "transformers"}

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    for each in [*project["dependencies"], *project["optional-dependencies"]["otel"]]:
        if re.split(r"[^\w.-]", each)[0] not in NOT_NEEDED:
            print(each)
