"""Records a release's signatures, saved files and results in `data/`. Run it once for each release.

    python -m tests.release.record COMMIT

It records whichever `apex` Python imports, on the CPU. The records so far are from PyTorch 2.13.
Of the names, it keeps those that the manual shows or an earlier record has. A name that NVIDIA Apex
has and the manual does not show must be added to the new JSON file by hand.
"""

import io
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import apex
from tests.amp.loops import reset_amp
from tests.parallel.ranks import Ranks
from tests.release import cases, surface, training_cases


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def modules():
    for name, (make, arguments) in cases.MODULES.items():
        module = cases.filled(make())
        cases.use_module(
            module, arguments(), "cpu"
        )  # A module in use may hold more than a new one.
        yield f"modules/{name}/whole", module
        yield f"modules/{name}/state", module.state_dict()
        yield f"modules/{name}/expected", cases.use_module(module, arguments(), "cpu")


def optimizers():
    for name, (_, dtype) in cases.OPTIMIZERS.items():
        params = cases.parameters(name, dtype)
        optimizer = cases.make_optimizer(name, params)
        cases.take_steps(optimizer, params, range(3))
        if name not in cases.CANNOT_BE_PICKLED:
            yield f"optimizers/{name}/whole", (params, optimizer)
        yield f"optimizers/{name}/state", (params, optimizer.state_dict())
        yield f"optimizers/{name}/expected", cases.take_steps(optimizer, params, range(3, 6))


def amp():
    for level in cases.LEVELS:
        model, optimizer = cases.initialize(level, cases.network())
        masters, scales = cases.train(model, optimizer, range(3))
        yield f"amp/{level}/state", (model.state_dict(), optimizer.state_dict(), scales, masters)
        yield f"amp/{level}/expected", cases.train(model, optimizer, range(3, 6))
        yield f"amp models/{level}/whole", model
        reset_amp()
        yield f"amp models/{level}/expected", cases.use_module(model, cases.rows(), "cpu")
    for name, make in cases.SCALERS.items():
        scaler = make()
        cases.follow_scale(scaler, 2)
        yield f"scalers/{name}/whole", scaler
        yield f"scalers/{name}/expected", cases.follow_scale(scaler, 5)


def shards():
    with tempfile.TemporaryDirectory() as folder:
        ranks = Ranks(2, "gloo", SimpleNamespace(mktemp=lambda name: Path(folder)))
        for name in training_cases.SHARDED:
            yield f"shards/{name}/state", ranks(training_cases.run_shards, name, range(3))
            yield f"shards/{name}/expected", ranks(training_cases.run_shards, name, range(6))
        ranks.stop()


def folders():
    for name in training_cases.FOLDERS:
        params = cases.parameters(name, cases.OPTIMIZERS[name][1])
        optimizer = cases.make_optimizer(name, params)
        cases.take_steps(optimizer, params, range(3))
        with tempfile.TemporaryDirectory() as folder:
            weights, state = get_state_dict(nn.ParameterList(params), optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
            yield f"folders/{name}/files", {f.name: f.read_bytes() for f in Path(folder).iterdir()}
        yield f"folders/{name}/expected", cases.take_steps(optimizer, params, range(3, 6))


def averages():
    weights = [param.detach() for param in cases.parameters("", torch.float32)]
    optimizer = training_cases.averaging(weights, [weight.clone() for weight in weights])
    tensors = training_cases.take_averaged_steps(optimizer, range(3))
    yield "averages/FusedAdamSWA/whole", optimizer
    yield "averages/FusedAdamSWA/state", (tensors, optimizer.state_dict())
    yield (
        "averages/FusedAdamSWA/expected",
        training_cases.take_averaged_steps(optimizer, range(3, 6)),
    )


def promised(snapshot):
    checkout = Path(apex.__file__).parents[4]
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    shown = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    shown.update(surface.CALLED_IMPLICITLY, ["forward"])
    earlier = [json.loads(path.read_text()) for path in cases.DATA.glob("*.json")]

    def is_promised(module, name):
        return set(name.split(".")) <= shown or any(name in e.get(module, ()) for e in earlier)

    return {
        module: {name: entry for name, entry in entries.items() if is_promised(module, name)}
        for module, entries in snapshot.items()
    }


def main():
    (commit,) = sys.argv[1:]
    stem = cases.DATA / f"{apex.__version__}-{commit}"
    if list(cases.DATA.glob(f"{stem.name}.*")):
        sys.exit(f"{stem.name} is recorded already, and a record must not change.")
    names = promised(surface.snapshot())
    with cases.one_rank(), zipfile.ZipFile(f"{stem}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for kind in (modules, optimizers, amp, shards, folders, averages):
            for name, value in kind():
                archive.writestr(zipfile.ZipInfo(f"{name}.pt"), saved(value), zipfile.ZIP_DEFLATED)
    Path(f"{stem}.json").write_text(json.dumps(names, indent=1) + "\n")


if __name__ == "__main__":
    main()
