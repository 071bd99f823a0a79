"""`bitpress convert ADAPTER OUT --for CHECKPOINT`: a LoRA adapter of the source, fitted to a smoothed checkpoint."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from .. import __version__
from ..checkpoint.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate, read_json
from ..checkpoint.output import MANIFEST, claim, write_json
from ..checkpoint.side_files import belongs, side_files
from ..config.options import Options, StrPath, public_name
from ..errors import BitpressError, OptionError
from ..evaluation.decoded import Decoded
from ..formats.reader import QuantizedCheckpoint
from ..loading.adapters import read_lora, rescaled_in, rewrite
from ..result import Rewritten
from . import running


def rewrite_adapter(adapter: StrPath, out: Path, checkpoint: StrPath, options: Options) -> Rewritten:
    if options.max_shard_size != Options().max_shard_size:
        raise OptionError("An adapter is one file. Leave out --max-shard-size.")
    with running(options, out) as progress:
        progress.phase("Reading the adapter")
        location, base = locate(adapter, options.revision), locate(checkpoint, None)
        tensors, stored = read_lora(location), QuantizedCheckpoint(base)
        if (rescaled := rescaled_in(base)) is None:
            raise BitpressError(
                f"{base.name} has no record of how it was smoothed. Quantize it again with this bitpress."
            )
        changed = rewrite(tensors, Decoded.alone(stored, options), rescaled)
        config = read_json(location.folder / ADAPTER_CONFIG)
        manifest = location.folder / MANIFEST
        if manifest.exists() and read_json(manifest).get("rewritten", {}).get("rescaled"):
            raise BitpressError(
                f"{location.name} is already fitted to a checkpoint. Give the adapter as it was trained."
            )

        result = Rewritten(out, len(tensors), len(changed))
        job = {"bitpress": __version__, "source": {"name": location.name}, "recipe": {"for": base.name}}
        with claim(out, location.folder) as output:
            output.begin_anew(options.overwrite)
            output.copy_files(location.folder, side_files(location), progress.note)
            if belongs(location, "README.md"):
                shutil.copyfile(location.folder / "README.md", output.staging / "README.md")
            save_file({**tensors, **changed}, output.staging / ADAPTER_WEIGHTS[0], {"format": "pt"})
            config |= {"base_model_name_or_path": public_name(checkpoint), "revision": None}
            write_json(output.staging / ADAPTER_CONFIG, config)
            output.publish(job | {"rewritten": {"tensors": result.tensors, "rescaled": result.rescaled}})
    return result
