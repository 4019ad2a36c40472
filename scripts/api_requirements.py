"""Print the project's dependencies, less the large ones that the API does not need."""

import re
import tomllib
from pathlib import Path

NOT_NEEDED = {"py-rattler", "torch", "transformers"}

if __name__ == "__main__":
    for each in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
        if re.split(r"[^\w.-]", each)[0] not in NOT_NEEDED:
            print(each)
