"""Time sepkit beside its peers, in one run and with the same threads. A whole run rewrites its tables in the docs."""

import importlib
import platform
import re
import warnings

import torch
from common import ROOT, arguments, speakers, table

PARTS = {
    "coding": "Sparse coding",
    "learning": "Learning",
    "programme": "The linear programme",
    "talkers": "Many sources",
    "command": "The default command",
    "features": "Each feature",
    "scaling": "Length and rate",
    "kernels": "Operations and bytes",
}
PAGE = ROOT / "docs/speed.md"


def caption(options):
    device = torch.device(options.device)
    card = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    voices = f"{len(speakers(options))} {'recorded' if options.speech else 'built-in'} speakers"
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    return (
        f"## Results on {device.type.upper()}\n\n{card}{torch.get_num_threads()} threads of {processor}, "
        f"Python {platform.python_version()}, torch {torch.__version__.partition('+')[0]}; {voices}.\n"
    )


def save(text, kind):
    """Replace the page's section for this kind of device, or add one."""
    section = f"<!-- {kind}: written by benchmarks/speed.py -->\n{text}\n<!-- end of {kind} -->"
    page, count = re.subn(
        rf"<!-- {kind}:.*<!-- end of {kind} -->", lambda _: section, PAGE.read_text("utf-8"), flags=re.S
    )
    PAGE.write_text(page if count else f"{page}\n{section}\n", "utf-8")


if __name__ == "__main__":
    options = arguments(__doc__, tuple(PARTS), minutes=40)
    warnings.simplefilter("ignore")  # scikit-learn warns of every capped run
    text = caption(options)
    for part in options.only:
        module = importlib.import_module(f"races.{part}")
        text += table(PARTS[part], module.HEADER, module.rows(options))
    if tuple(options.only) == tuple(PARTS):
        save(text, torch.device(options.device).type)
