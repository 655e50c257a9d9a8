"""Make an onnxruntime-genai model folder run its attention on these kernels."""

import json
import shutil
from pathlib import Path

from ortops._errors import OrtopsError
from ortops._model.folder import read_json
from ortops._model.staging import staged
from ortops._runtime.library import cuda_architectures, get_library_path

_CONFIG = "genai_config.json"


def prepare_folder(folder: Path) -> str:
    """Copy the libraries in and name them in the configuration; return what was done.

    onnxruntime-genai loads a library only from a few folders, and the model's is one of them.
    """
    if not (folder / _CONFIG).is_file():
        raise OrtopsError(
            f"{folder} has no {_CONFIG}; onnxruntime-genai's model builder writes one"
        )
    config = read_json(folder / _CONFIG)
    try:
        options = config["model"]["decoder"].setdefault("session_options", {})
    except (KeyError, TypeError, AttributeError) as error:
        raise OrtopsError(f"{folder / _CONFIG} has no section model.decoder") from error
    override = Path(get_library_path(override=True))
    other = options.get("custom_ops_library")
    if other and Path(other).name != override.name:
        raise OrtopsError(f"{_CONFIG} already loads {other}, and it can name only one library")
    providers = {name.lower() for entry in options.get("provider_options", []) for name in entry}
    if "cuda" in providers and not cuda_architectures():
        raise OrtopsError(
            f"{_CONFIG} asks for CUDA, and this is a CPU-only build of ortops; "
            "reinstall it with nvcc on the PATH"
        )
    options["custom_ops_library"] = override.name
    # New files replace the old by renaming, so a running server keeps the library that it mapped.
    with staged(folder) as scratch:
        for library in (get_library_path(), override):
            shutil.copy(library, scratch)
    with staged(folder) as scratch:
        (scratch / _CONFIG).write_text(json.dumps(config, indent=4) + "\n")
    return f"{folder / _CONFIG} now loads {override.name}; the model itself is unchanged"
