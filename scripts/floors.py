"""Print each requirement of pyproject.toml pinned at its floor, for `pip install`."""

import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
requirements = [
    *settings["build-system"]["requires"],
    *settings["project"]["dependencies"],
    *settings["project"]["optional-dependencies"]["export"],
]
for requirement in requirements:
    if not requirement.startswith("torch"):  # PyPI's builds of it bring gigabytes of CUDA
        print(requirement.replace(">=", "=="))
