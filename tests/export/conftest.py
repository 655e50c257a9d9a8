import functools

import pytest

from export.families import build
from ortops._export.export import export


@pytest.fixture(scope="session")
def export_of(tmp_path_factory):
    """A family's tiny model, and the folder of its export. Each is traced only once."""

    @functools.cache
    def exported(family, **options):
        model, folder = build(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder / "checkpoint")
        return model, export(str(folder / "checkpoint"), folder / "export", **options).parent

    return exported
