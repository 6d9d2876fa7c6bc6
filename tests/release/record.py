"""Records a release's signatures, saved files and results in `data/`. Run it once for each release.

    python -m tests.release.record

It records whichever `apex` Python imports, on the CPU. Version 0.1.0 was recorded at commit
c95dd23, with PyTorch 2.13.
"""

import io
import json
import sys
import zipfile

import torch
from torch import nn

import apex
from tests.amp.loops import reset_amp
from tests.release import cases, surface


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
        params = [nn.Parameter(cases.wave(*shape).to(dtype)) for shape in [(3, 4), (5,), (7,)]]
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


def main():
    stem = cases.DATA / apex.__version__
    if list(cases.DATA.glob(f"{stem.name}.*")):
        sys.exit(f"{apex.__version__} is recorded already, and a record must not change.")
    cases.DATA.mkdir(exist_ok=True)
    with open(f"{stem}.json", "w") as file:
        print(json.dumps(surface.snapshot(), indent=1), file=file)
    with cases.one_rank(), zipfile.ZipFile(f"{stem}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for kind in (modules, optimizers, amp):
            for name, value in kind():
                archive.writestr(zipfile.ZipInfo(f"{name}.pt"), saved(value), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
