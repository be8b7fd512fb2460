import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module into a folder on the path, in place of any earlier one, and imports it."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(name, source):
        file = folder / f"{name.replace('.', '/')}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(textwrap.dedent(source))
        for loaded in {name, name.partition(".")[0]}:
            names.add(loaded)
            sys.modules.pop(loaded, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    write.folder = folder
    yield write
    for name in names:
        sys.modules.pop(name, None)
